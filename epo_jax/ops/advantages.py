"""Generalised advantage estimation (Schulman et al., arXiv 1506.02438)."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """Advantages for arrays of shape [time, ...], in logarithmic depth.

        δ[t] = r[t] + γ·V(s′[t])·(1 − terminated[t]) − V(s[t])
        A[t] = δ[t] + γλ·(1 − ended[t])·A[t + 1],   A[T] = 0

    `next_values` are of the observations before any reset. So a truncation and the rollout's last
    step bootstrap, a termination does not, and nothing flows from one episode into another.

    >>> zeros, never = jnp.zeros(3), jnp.zeros(3, bool)
    >>> gae(jnp.ones(3), zeros, zeros, never, never, gamma=0.5, gae_lambda=1.0).tolist()
    [1.75, 1.5, 1.0]
    """
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])
    errors = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    ended = jnp.logical_or(terminated, truncated)
    decays = jnp.where(ended, 0.0, gamma * gae_lambda).astype(errors.dtype)

    def compose(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        # Each step is the map A ↦ error + decay·A, and such maps compose.
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    return jax.lax.associative_scan(compose, (decays, errors), reverse=True)[1]
