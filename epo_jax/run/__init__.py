"""The host side: devices, the training loop, resuming and evaluation."""
