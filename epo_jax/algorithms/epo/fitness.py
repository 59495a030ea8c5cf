"""Fitness from fixed windows.

Episodes are scored in rounds. A round takes the first few episodes that each slot begins, and
closes when every slot has finished them. So all genes are scored on equally many episodes from
the same starts, and one that lasts long is waited for.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.algorithms.epo.plan import Plan
from epo_jax.ops.pooling import pooled_mean, pooled_sum
from epo_jax.rollout import Slots, Window, start_keys


class Scores(struct.PyTreeNode):
    """The returns so far, pooled over devices."""

    episode_return: Array  # the mean of the latest generation in which an episode ended
    fitness: Array  # [genes]: the mean over the rounds closed since the last selection
    rounds: Array  # how many those are
    pending: Array  # [genes]: the open round's returns so far, as a share of their mean
    age: Array  # generations since the last selection

    @classmethod
    def empty(cls, genes: int) -> "Scores":
        unknown, zero = jnp.full(genes, jnp.nan, jnp.float32), jnp.zeros((), jnp.int32)
        return cls(unknown[0], unknown, zero, jnp.zeros_like(unknown), zero)


def score(
    plan: Plan, scores: Scores, slots: Slots, window: Window, key: Array
) -> tuple[Scores, Slots, Array]:
    """Take in a window's finished episodes. Also returns whether a round has just closed."""
    returns = jnp.where(window.ended, window.episode_return, 0.0)
    total, ended = pooled_sum((returns.sum(), window.ended.sum()), plan.axis)
    latest = jnp.where(ended > 0, total / jnp.maximum(ended, 1), scores.episode_return)
    scores = scores.replace(episode_return=latest)
    if plan.config.num_genes == 1:
        return scores.replace(fitness=latest[None]), slots, jnp.array(False)

    quota = plan.config.fitness_episodes
    counted = jnp.where((window.episode >= 0) & (window.episode < quota), returns, 0.0)
    pending = scores.pending + pooled_mean(counted.sum(axis=0).mean(axis=0), plan.axis) / quota
    closed = pooled_sum((slots.episode < quota).sum(), plan.axis) == 0

    earlier = jnp.where(scores.rounds > 0, scores.fitness * scores.rounds, 0.0)
    scores = scores.replace(
        fitness=jnp.where(closed, (earlier + pending) / (scores.rounds + 1), scores.fitness),
        rounds=scores.rounds + closed,
        pending=jnp.where(closed, 0.0, pending),
        age=scores.age + 1,
    )
    # Episodes under way become number −1 of the next round, which does not count them: their
    # starts differ between genes, and their genes may be about to change.
    fresh_keys = start_keys(key, slots.episode.shape, plan.config.same_starts)
    slots = slots.replace(
        episode=jnp.where(closed, -1, slots.episode),
        start_key=jnp.where(closed, fresh_keys, slots.start_key),
    )
    return scores, slots, closed


def after_selection(scores: Scores, selected: Array) -> Scores:
    """Forget the rounds of genes that have changed. Their fitness shows until the next closes."""
    rounds, age = jax.tree.map(lambda x: jnp.where(selected, 0, x), (scores.rounds, scores.age))
    return scores.replace(rounds=rounds, age=age)
