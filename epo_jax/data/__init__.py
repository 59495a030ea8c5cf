"""Experience: rollouts of fixed length, whole episodes, and batches to learn from."""
