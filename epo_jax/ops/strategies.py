"""The maths of evolution strategies and novelty search."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from epo_jax.ops.genetics import comparable


def utilities(scores: Array) -> Array:
    """rank / (n − 1) − ½. Ties share their average rank, and what is not finite ranks last.

    >>> utilities(jnp.array([7.0, jnp.nan, 7.0])).tolist()
    [0.25, -0.5, 0.25]
    """
    scores = comparable(scores)
    below, up_to = (jnp.searchsorted(jnp.sort(scores), scores, side) for side in ("left", "right"))
    return ((below + up_to - len(scores)) / (2 * (len(scores) - 1))).astype(jnp.float32)


def pair_weights(returns: Array, novelties: Array | None, reward_weight: ArrayLike) -> Array:
    """The weight of each z in the ascent direction, the mean of utility × signed z.

    Scores are [pairs, 2], for θ + σz and θ − σz. Utility is w·reward's + (1 − w)·novelty's.

    >>> pair_weights(jnp.array([[3.0, 1.0]]), None, 1.0).tolist()
    [0.5]
    """
    chex.assert_shape(returns, (None, 2))
    utility = utilities(returns.ravel())
    if novelties is not None:
        utility = reward_weight * utility + (1 - reward_weight) * utilities(novelties.ravel())
    return (utility[::2] - utility[1::2]) / returns.size


def novelty(behaviors: Array, archive: Array, filled: ArrayLike, neighbors: int) -> Array:
    """Each behaviour's mean distance to its nearest neighbours in the archive's first rows.

    >>> novelty(jnp.zeros((1, 1)), jnp.array([[1.0], [9.0], [3.0], [0.0]]), 3, 2).tolist()
    [2.0]
    """
    squares = jnp.square(behaviors[:, None] - archive).sum(axis=-1)
    known = (jnp.arange(len(archive)) < filled) & jnp.isfinite(squares)
    nearest = -jax.lax.top_k(jnp.where(known, -squares, -jnp.inf), min(neighbors, len(archive)))[0]
    return jnp.sqrt(nearest).mean(axis=-1, where=jnp.isfinite(nearest))


def tested_return(returns: Array) -> tuple[Array, Array]:
    """The mean of a policy's returns, or −∞ if none is finite, and its standard error.

    A few returns far above the rest are glitches. They count as above the median by ten times its
    distance from the lowest.

    >>> [float(x) for x in tested_return(jnp.array([2.0, 2.0, 1e9, 2.0, jnp.nan]))]
    [2.0, 0.0]
    """
    finite = jnp.isfinite(returns)
    count = finite.sum()
    ordered = jnp.sort(jnp.where(finite, returns, jnp.inf))
    median = ordered[count // 2]
    returns = jnp.minimum(returns, median + 10 * (median - ordered[0]))
    error = jnp.sqrt(returns.var(where=finite) / jnp.maximum(count - 1, 1))
    return comparable(returns.mean(where=finite)), jnp.nan_to_num(error)


def adapt_weight(
    weight: Array, waited: Array, improved: Array, step: ArrayLike, patience: int, floor: ArrayLike
) -> tuple[Array, Array]:
    """NSRA's weight on reward, and the generations since it last had cause to move."""
    stuck = waited + 1 >= patience
    lowered = jnp.where(stuck, jnp.maximum(weight - step, floor), weight)
    weight = jnp.where(improved, jnp.minimum(weight + step, 1), lowered)
    return weight, jnp.where(improved | stuck, 0, waited + 1)
