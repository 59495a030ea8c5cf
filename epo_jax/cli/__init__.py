"""The `epo-jax` command."""

from epo_jax.cli.commands import main

__all__ = ["main"]
