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
from epo_jax.ops.pooling import gathered, pooled_mean, pooled_sum
from epo_jax.rollout import Slots, Window, start_keys


class Scores(struct.PyTreeNode):
    """The returns so far, pooled over devices."""

    episode_return: Array  # the mean of the latest generation in which an episode ended
    fitness: Array  # [genes]: the mean over the rounds closed since the last selection
    rounds: Array  # how many those are
    age: Array  # generations since the last selection

    @classmethod
    def empty(cls, genes: int) -> "Scores":
        unknown, zero = jnp.full(genes, jnp.nan, jnp.float32), jnp.zeros((), jnp.int32)
        return cls(unknown[0], unknown, zero, zero)


def score(
    plan: Plan, scores: Scores, slots: Slots, window: Window, key: Array
) -> tuple[Scores, Slots, Array]:
    """Take in a window's finished episodes. Also returns whether a round has just closed."""
    config = plan.config
    returns = jnp.where(window.ended, window.episode_return, 0.0)
    shown = slice(1 if config.master else None)  # the master's score is the run's
    total, ended = pooled_sum(
        (returns[..., shown].sum(), window.ended[..., shown].sum()), plan.axis
    )
    latest = jnp.where(ended > 0, total / jnp.maximum(ended, 1), scores.episode_return)
    scores = scores.replace(episode_return=latest)
    if config.pool_size == 1:
        return scores.replace(fitness=latest[None]), slots, jnp.array(False)

    quota = config.fitness_episodes
    places = window.episode[..., None] == jnp.arange(quota)
    assert slots.carried is not None
    pending = slots.carried["returns"] + jnp.where(places, returns[..., None], 0.0).sum(axis=0)
    closed = pooled_sum((slots.episode < quota).sum(), plan.axis) == 0
    if config.fitness is None:
        fitness = pooled_mean(pending.mean(axis=(0, 2)), plan.axis)
    else:
        by_gene = gathered(pending, plan.axis).swapaxes(0, 1).reshape(config.pool_size, -1)
        fitness = config.fitness(by_gene).astype(jnp.float32)

    earlier = jnp.where(scores.rounds > 0, scores.fitness * scores.rounds, 0.0)
    scores = scores.replace(
        fitness=jnp.where(closed, (earlier + fitness) / (scores.rounds + 1), scores.fitness),
        rounds=scores.rounds + closed,
        age=scores.age + 1,
    )
    # Episodes under way become number −1 of the next round, which does not count them: their
    # starts differ between genes, and their genes may be about to change.
    fresh_keys = start_keys(key, slots.episode.shape, config.same_starts)
    slots = slots.replace(
        episode=jnp.where(closed, -1, slots.episode),
        start_key=jnp.where(closed, fresh_keys, slots.start_key),
        carried=slots.carried | {"returns": jnp.where(closed, 0.0, pending)},
    )
    return scores, slots, closed


def after_selection(scores: Scores, selected: Array) -> Scores:
    """Forget the rounds of genes that have changed. Their fitness shows until the next closes."""
    rounds, age = jax.tree.map(lambda x: jnp.where(selected, 0, x), (scores.rounds, scores.age))
    return scores.replace(rounds=rounds, age=age)
