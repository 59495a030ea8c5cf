"""Speed beside the peers, and over sizes. Run `python -m benchmarks.speed --help`."""
