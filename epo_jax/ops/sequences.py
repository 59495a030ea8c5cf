"""Looking ahead along the first axis, which is time."""

import jax.numpy as jnp
from jax import Array

from epo_jax.ops.trees import expand_like


def ahead(x: Array, steps: int) -> Array:
    """x(t + steps). Past the end it wraps around, so see `unbroken`."""
    return jnp.roll(x, -steps, axis=0)


def unbroken(ended: Array, steps: int) -> Array:
    """Where the `steps` steps from t on are all there, and all in one episode.

    >>> unbroken(jnp.array([False, True, False, False]), 2).tolist()
    [True, False, True, False]
    """
    whole = expand_like(jnp.arange(len(ended)) + steps <= len(ended), ended)
    whole = jnp.broadcast_to(whole, ended.shape)
    for step in range(steps - 1):
        whole &= ~ahead(ended, step)
    return whole
