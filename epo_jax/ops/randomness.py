"""Keys, noise and shuffles, in the forms that compile and run fastest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.ops.collectives import device_index
from epo_jax.settings import ConfigError


def checked_key(key: Array) -> Array:
    """One key of JAX's default kind, typed or raw. States hold keys as raw data, without a kind."""
    usual = jax.eval_shape(lambda: [jax.random.key(0), jax.random.PRNGKey(0)])
    given = getattr(key, "shape", None), getattr(key, "dtype", None)
    if not any(given == (kind.shape, kind.dtype) for kind in usual):
        raise ConfigError(
            f"key={key!r} must be one key of the default kind, such as jax.random.key(0). For "
            "several, use jax.vmap."
        )
    return key


def split_keys(key: Array, shared: int, per_device: int, axis_name: str | None) -> list[Array]:
    """From a key that all devices have: `shared` keys alike on all, then some that differ."""
    first = shared + device_index(axis_name) * per_device
    indices = jnp.concatenate([jnp.arange(shared), first + jnp.arange(per_device)])
    return list(jax.vmap(jax.random.fold_in, (None, 0))(key, indices))


def noise(sampler: Callable[..., Array], key: Array, shape: tuple[int, ...]) -> Array:
    """`sampler(key, shape)` in float32, drawn flat: on a CPU that compiles several times faster."""
    return sampler(key, (math.prod(shape),), jnp.float32).reshape(shape)


def generation_key(run_key: Array, generation: Array) -> Array:
    """From the run's key, as raw data. So a resumed run draws what an unbroken one would."""
    return jax.random.fold_in(jax.random.wrap_key_data(run_key), generation)


def partitions(key: Array, count: int, groups: int, times: int) -> Array:
    """Deal `range(count)` into equal groups at random. Shape [times, groups, count // groups].

    A shuffle would sort, which on a CPU costs as much as several gradient steps. Here the items
    lie in a grid of `groups` rows. Each row is rotated by a random amount, and then each column.
    Any two items end up together about once in `groups` deals, as after a shuffle.

    >>> sorted(partitions(jax.random.key(0), 6, 2, times=1).ravel().tolist())
    [0, 1, 2, 3, 4, 5]
    """
    size = count // groups

    def deal(turns: Array) -> Array:
        rows = (jnp.arange(groups)[:, None] + turns[groups:]) % groups
        columns = (jnp.arange(size) + turns[rows]) % size
        return rows * size + columns

    bits = jax.random.bits(key, (times * (groups + size),), jnp.uint32)
    return jax.vmap(deal)((bits >> 2).astype(jnp.int32).reshape(times, -1))
