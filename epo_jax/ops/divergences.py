"""Between diagonal Gaussians."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def gaussian_kl(
    mean: Array,
    log_variance: Array,
    other_mean: ArrayLike = 0.0,
    other_log_variance: ArrayLike = 0.0,
) -> Array:
    """KL(N(μ, σ²) ‖ N(m, s²)) = ½·Σ (σ²/s² + (μ − m)²/s² − 1 − ln(σ²/s²)), over the last axis.

    >>> float(gaussian_kl(jnp.array([2.0]), jnp.array([0.0])))
    2.0
    """
    log_ratio = log_variance - other_log_variance
    distance = jnp.square(mean - other_mean) / jnp.exp(other_log_variance)
    return (jnp.expm1(log_ratio) - log_ratio + distance).sum(axis=-1) / 2
