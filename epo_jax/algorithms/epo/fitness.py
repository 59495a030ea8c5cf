"""Fitness from fixed windows.

Episodes are scored in rounds. A round takes the first few episodes that each slot begins, and
closes when every slot has finished them. So all genes are scored on equally many episodes from
the same starts, and one that lasts long is waited for, unless it is overdue.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.algorithms.epo.plan import Plan
from epo_jax.data.rollout import RolloutState, Trajectory, start_keys
from epo_jax.ops.collectives import gathered, pooled_sum

RECENT_ROUNDS = 3

# An episode is overdue at this many times the length of recent ones, within these steps.
_PATIENCE, _SHORTEST_WAIT, _LONGEST_WAIT = 8, 512, 4096
_SHORT_LIMIT = 1000  # a time limit up to this is always waited for


class Scores(struct.PyTreeNode):
    """The returns so far, pooled over devices."""

    episode_return: Array  # the mean of the latest generation in which an episode ended
    episode_length: Array  # likewise
    fitness: Array  # [genes]: the mean over the recent rounds since the last selection
    recent: Array  # [RECENT_ROUNDS, genes]: each round's, the latest first
    rounds: Array  # how many have closed since the last selection
    age: Array  # generations since the last selection

    @classmethod
    def empty(cls, genes: int) -> "Scores":
        unknown, zero = jnp.full(genes, jnp.nan, jnp.float32), jnp.zeros((), jnp.int32)
        recent = jnp.zeros((RECENT_ROUNDS, genes), jnp.float32)
        return cls(unknown[0], unknown[0], unknown, recent, zero, zero)


def empty_round(shape: tuple[int, ...], episodes: int) -> dict[str, Array]:
    """What each slot carries through a round: its episodes' returns, and all its reward."""
    return {
        "returns": jnp.zeros((*shape, episodes), jnp.float32),
        "round_reward": jnp.zeros(shape, jnp.float32),
    }


def reported(plan: Plan, window: Trajectory) -> tuple[Array, Array]:
    """The returns so far at each step, and which of them finish an episode that the run reports."""
    shown = slice(1 if plan.config.master else None)  # the master's score is the run's
    return window.episode_return[..., shown], window.finished[..., shown]


def score(
    plan: Plan, scores: Scores, slots: RolloutState, window: Trajectory, key: Array
) -> tuple[Scores, RolloutState, Array]:
    """Take in a window's finished episodes. Also returns whether a round has just closed."""
    config = plan.config
    returns, finished = reported(plan, window)
    lengths = window.time[..., : finished.shape[-1]].astype(jnp.float32) + 1
    total, steps, count = pooled_sum(
        (returns.sum(where=finished), lengths.sum(where=finished), finished.sum()), plan.axis
    )
    latest = jnp.where(count > 0, total / jnp.maximum(count, 1), scores.episode_return)
    length = jnp.where(count > 0, steps / jnp.maximum(count, 1), scores.episode_length)
    scores = scores.replace(episode_return=latest, episode_length=length)
    if config.pool_size == 1:
        return scores.replace(fitness=latest[None]), slots, jnp.array(False)

    assert slots.carried is not None
    places = jnp.arange(config.fitness_episodes)
    ends_here = window.ended[..., None] & (window.episode[..., None] == places)
    returns = jnp.where(window.finished, window.episode_return, jnp.nan)
    carried = {
        "returns": slots.carried["returns"] + jnp.where(ends_here, returns[..., None], 0.0).sum(0),
        "round_reward": slots.carried["round_reward"] + window.reward.sum(axis=0),
    }
    unfinished = slots.episode[..., None] <= places
    awaited = unfinished.any(axis=-1) & (slots.time <= _patience(plan, length))
    closed = pooled_sum(awaited.sum(), plan.axis) == 0
    # An overdue episode scores what its slot has earned during the round.
    returns = jnp.where(unfinished, carried["round_reward"][..., None], carried["returns"])

    recent = jnp.concatenate([_of_round(plan, returns)[None], scores.recent[:-1]])
    fitness = recent.mean(axis=0, where=jnp.arange(RECENT_ROUNDS)[:, None] <= scores.rounds)
    scores = scores.replace(
        fitness=jnp.where(closed, fitness, scores.fitness),
        recent=jnp.where(closed, recent, scores.recent),
        rounds=scores.rounds + closed,
        age=scores.age + 1,
    )
    # Episodes under way become number −1 of the next round, which does not count them: their
    # starts differ between genes, and their genes may be about to change.
    fresh_keys = start_keys(key, slots.episode.shape, config.same_starts)
    slots = slots.replace(
        episode=jnp.where(closed, -1, slots.episode),
        start_key=jnp.where(closed, fresh_keys, slots.start_key),
        carried=slots.carried | jax.tree.map(lambda x: jnp.where(closed, 0.0, x), carried),
    )
    return scores, slots, closed


def after_selection(scores: Scores, selected: Array) -> Scores:
    """Forget the rounds of genes that have changed. Their fitness shows until the next closes."""
    rounds, age = jax.tree.map(lambda x: jnp.where(selected, 0, x), (scores.rounds, scores.age))
    return scores.replace(rounds=rounds, age=age)


def _patience(plan: Plan, length: Array) -> Array:
    """The steps after which an episode is no longer waited for. `length` is NaN at first."""
    patience = jnp.clip(
        jnp.nan_to_num(_PATIENCE * length, nan=jnp.inf), _SHORTEST_WAIT, _LONGEST_WAIT
    )
    limit = plan.env.time_limit
    return patience if limit is None else jnp.where(limit <= _SHORT_LIMIT, _LONGEST_WAIT, patience)


def _of_round(plan: Plan, returns: Array) -> Array:
    """Each gene's fitness, from returns of shape [environments, genes, episodes]."""
    by_gene = gathered(returns, plan.axis).swapaxes(0, 1).reshape(plan.config.pool_size, -1)
    means = jnp.nanmean(by_gene, axis=1)  # an episode that was lost to a NaN does not count
    if plan.config.fitness is None:
        return means
    filled = jnp.where(jnp.isnan(by_gene), means[:, None], by_gene)
    return plan.config.fitness(filled).astype(jnp.float32)
