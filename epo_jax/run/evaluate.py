"""Scoring a trained policy."""

import numbers
from typing import Any

import jax
from jax import Array

from epo_jax.episodes import Progress, Watcher, play
from epo_jax.ops.randomness import checked_key
from epo_jax.policy import Policy


def evaluate(policy: Policy, key: Array, episodes: int = 128, gene: Any = None) -> Array:
    """The undiscounted returns of whole, greedy episodes, by default of the fittest gene.

    evaluate(result.policy, jax.random.key(1)).mean()
    """
    if not isinstance(episodes, numbers.Integral) or episodes < 1:
        raise ValueError(f"episodes={episodes!r} must be a whole number of at least 1.")
    return _returns(policy, checked_key(key), int(episodes), policy.check_gene(gene))


def play_greedily(
    policy: Policy, key: Array, episodes: int, gene: Any, watcher: Watcher | None = None
) -> tuple[Progress, Any]:
    def act(observations: Any, memory: Any, rewards: Array) -> tuple[Any, Any]:
        return policy.act(observations, memory, gene=gene, reward=rewards)

    return play(policy.env, act, jax.random.split(key, episodes), watcher)


@jax.jit(static_argnums=2)
def _returns(policy: Policy, key: Array, episodes: int, gene: Any) -> Array:
    return play_greedily(policy, key, episodes, gene)[0].returns
