"""Surrogate losses, one value per sample, of ln ρ = ln π(a|s) − ln π_old(a|s) and advantage A."""

import chex
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from epo_jax.ops.statistics import moments


def normalize_advantages(advantages: Array, axis_name: str | None = None) -> Array:
    """(A − mean) / √(variance + 1e-5), and exactly 0 where the advantages do not vary.

    >>> normalize_advantages(jnp.array([3.0])).tolist()
    [0.0]
    """
    mean, variance = moments(advantages.ravel(), axis_name)
    # The mean of equal numbers can be off by rounding, which must not pass for a signal.
    varies = variance > 1e-12 * jnp.maximum(mean**2, 1.0)
    return jnp.where(varies, (advantages - mean) / jnp.sqrt(variance + 1e-5), 0.0)


def ppo_loss(
    log_ratio: Array, advantages: Array, clip: ArrayLike = 0.2, clip_high: ArrayLike | None = None
) -> Array:
    """−min(ρA, clip(ρ, 1 ± ε)·A), from Schulman et al., arXiv 1707.06347.

    In all three losses, `clip_high` is a separate ε for ratios that rise.

    >>> ppo_loss(jnp.log(jnp.array([2.0])), jnp.array([1.0]), clip=0.5).tolist()
    [-1.5]
    """
    chex.assert_equal_shape([log_ratio, advantages])
    ratio = jnp.exp(log_ratio)
    bound = 1 + jnp.sign(advantages) * _epsilon(advantages, clip, clip_high)
    return -advantages * jnp.where((ratio - bound) * advantages > 0, bound, ratio)


def spo_loss(
    log_ratio: Array, advantages: Array, clip: ArrayLike = 0.2, clip_high: ArrayLike | None = None
) -> Array:
    """−ρA + |A|(ρ − 1)² / 2ε, from Xie et al., arXiv 2401.16025.

    >>> spo_loss(jnp.log(jnp.array([2.0])), jnp.array([1.0]), clip=0.5).tolist()
    [-1.0]
    """
    chex.assert_equal_shape([log_ratio, advantages])
    ratio, epsilon = jnp.exp(log_ratio), _epsilon(log_ratio, clip, clip_high)
    return jnp.abs(advantages) * (ratio - 1) ** 2 / (2 * epsilon) - ratio * advantages


def hpo_loss(
    log_ratio: Array, advantages: Array, clip: ArrayLike = 0.2, clip_high: ArrayLike | None = None
) -> Array:
    """|A|·Huber_ε(ln ρ − ε·clip(A, ±2)) / ε: a regression of ln ρ onto a bounded target.

    >>> hpo_loss(jnp.array([0.0]), jnp.array([1.0]), clip=0.5).tolist()
    [0.25]
    """
    chex.assert_equal_shape([log_ratio, advantages])
    epsilon = _epsilon(advantages, clip, clip_high)
    target = epsilon * jnp.clip(advantages, -2, 2)
    return jnp.abs(advantages) * optax.huber_loss(log_ratio, target, delta=epsilon) / epsilon


def dual_clip(losses: Array, advantages: Array, bound: ArrayLike) -> Array:
    """Cap the loss of a negative advantage at bound·|A|, from Ye et al., arXiv 1912.09729.

    >>> dual_clip(jnp.array([9.0]), jnp.array([-1.0]), bound=3.0).tolist()
    [3.0]
    """
    return jnp.where(advantages < 0, jnp.minimum(losses, -advantages * bound), losses)


def _epsilon(direction: Array, low: ArrayLike, high: ArrayLike | None) -> ArrayLike:
    return low if high is None else jnp.where(direction >= 0, high, low)


POLICY_LOSSES = {"ppo": ppo_loss, "spo": spo_loss, "hpo": hpo_loss}
