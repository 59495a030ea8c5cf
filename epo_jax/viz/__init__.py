"""Pictures: learning curves, and GIFs of a policy."""
