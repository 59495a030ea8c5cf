"""Evolutionary Policy Optimization (Wang, Su, Gupta and Pathak, arXiv 2503.19037)."""
