"""How well things learn. Run `python -m benchmarks.learning --help`."""
