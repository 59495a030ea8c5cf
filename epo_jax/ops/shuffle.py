"""Random minibatches without a sort, which on a CPU costs as much as several gradient steps."""

import jax
import jax.numpy as jnp
from jax import Array


def partition(key: Array, count: int, groups: int) -> Array:
    """Deal `range(count)` into equal groups at random. Shape [groups, count // groups].

    The items lie in a grid of `groups` rows. Each row is rotated by a random amount, and then
    each column. Any two items end up together about once in `groups` draws, as after a shuffle.

    >>> sorted(partition(jax.random.key(0), 6, 2).ravel().tolist())
    [0, 1, 2, 3, 4, 5]
    """
    size = count // groups
    turns = (jax.random.bits(key, (groups + size,), jnp.uint32) >> 2).astype(jnp.int32)
    rows = (jnp.arange(groups)[:, None] + turns[groups:]) % groups
    columns = (jnp.arange(size) + turns[rows]) % size
    return rows * size + columns
