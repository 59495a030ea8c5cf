"""Evolution strategies (arXiv 1703.03864), with novelty search (arXiv 1712.06560)."""
