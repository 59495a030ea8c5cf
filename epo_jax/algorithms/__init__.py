"""The algorithms, each a pure `init` and `step` for one device."""
