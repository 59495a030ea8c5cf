"""The host side: devices, the training loop, run folders, evaluation, pictures and export."""
