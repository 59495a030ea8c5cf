"""Run folders and their formats."""
