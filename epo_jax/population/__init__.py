"""Populations of genes: how they start, how they are scored, and how they evolve."""
