"""HL-Gauss: regression as classification over bins (Farebrother et al., arXiv 2403.03950).

Positions are measured in bins: bin i covers [i, i + 1].
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

SIGMA = 2.0
"""The smoothing Gaussian's deviation, in bins."""


def histogram(positions: Array, bins: int) -> Array:
    """The share of N(position, σ²) in each bin, scaled to sum to 1. Shape [..., bins].

    >>> histogram(jnp.array(1.0), bins=2).tolist()
    [0.5, 0.5]
    """
    # Further out the masses would underflow, and leave no gradient towards the edge.
    positions = jnp.clip(positions, -4 * SIGMA, bins + 4 * SIGMA)
    centres = jnp.arange(bins, dtype=positions.dtype) + 0.5
    z2 = jnp.minimum(jnp.square((centres - positions[..., None]) / SIGMA), 100.0)
    # A bin of width h holds φ(z)·h·Σ He₂ₖ(z)·(h/2)²ᵏ/(2k + 1)!, with He the Hermite polynomials.
    # Four terms reach float32's precision, which differences of erf lose in the tails.
    h2 = 1 / SIGMA**2
    series = (
        1
        + (z2 - 1) * (h2 / 24)
        + ((z2 - 6) * z2 + 3) * (h2**2 / 1920)
        + (((z2 - 15) * z2 + 45) * z2 - 15) * (h2**3 / 322560)
    )
    mass = jnp.exp(-z2 / 2) * series
    return mass * (1 / mass.sum(axis=-1, keepdims=True))


@jax.custom_jvp
def loss(logits: Array, positions: Array) -> Array:
    """Cross-entropy between the logits, [..., bins], and each position's histogram.

    Positions are targets, and get no gradient.

    >>> round(float(loss(jnp.zeros(2), jnp.array(1.0))), 4)  # ln 2
    0.6931
    """
    return _loss_and_gradient(logits, positions)[0]


@loss.defjvp
def _loss_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    value, gradient = _loss_and_gradient(*primals)
    return value, jnp.sum(gradient * tangents[0], axis=-1)


def _loss_and_gradient(logits: Array, positions: Array) -> tuple[Array, Array]:
    """The gradient is softmax − histogram. Written out, it takes half of autodiff's passes."""
    chex.assert_shape(positions, logits.shape[:-1])
    shape, logits = logits.shape, logits.reshape(-1, logits.shape[-1])
    targets = histogram(positions.ravel(), shape[-1])
    top = logits.max(axis=-1)
    weights = jnp.exp(logits - top[..., None])
    total = weights.sum(axis=-1)
    value = jnp.log(total) + top - jnp.sum(targets * logits, axis=-1)
    return value.reshape(shape[:-1]), (weights * (1 / total)[..., None] - targets).reshape(shape)


def expectation(logits: Array) -> Array:
    """The mean position under softmax(logits).

    >>> float(expectation(jnp.zeros(4)))
    2.0
    """
    rows = logits.reshape(-1, logits.shape[-1])  # a CPU reduces over more axes many times slower
    weights = jnp.exp(rows - jax.lax.stop_gradient(rows).max(axis=-1, keepdims=True))
    centres = jnp.arange(rows.shape[-1], dtype=rows.dtype) + 0.5
    return ((weights * centres).sum(axis=-1) / weights.sum(axis=-1)).reshape(logits.shape[:-1])
