"""Scoring a trained policy."""

import numbers

import jax
from jax import Array

from epo_jax.policy import Policy
from epo_jax.rollout import play_episodes

_play = jax.jit(play_episodes, static_argnames="episodes")


def evaluate(policy: Policy, key: Array, episodes: int = 128, gene: int | None = None) -> Array:
    """The undiscounted returns of whole, greedy episodes, by default of the fittest gene.

    evaluate(result.policy, jax.random.key(1)).mean()
    """
    if not isinstance(episodes, numbers.Integral) or episodes < 1:
        raise ValueError(f"episodes={episodes!r} must be a whole number of at least 1.")
    return _play(policy, key, int(episodes), policy.check_gene(gene))
