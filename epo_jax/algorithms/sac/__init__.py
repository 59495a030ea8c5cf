"""Discrete soft actor-critic, and SAC-AE."""
