"""Fitness from rollouts of fixed length.

Episodes are scored in rounds. A round takes the first few episodes that each environment begins,
and closes when every one has finished them. So all genes are scored on equally many episodes from
the same starts, and one that lasts long is waited for, unless it is overdue.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.trajectory import Trajectory
from epo_jax.data.rollout import RolloutState, start_keys
from epo_jax.naming import stored
from epo_jax.ops.collectives import gathered, pooled_sum
from epo_jax.ops.statistics import RunningMoments

RECENT_ROUNDS = 3

# An episode is overdue at this many times the length of recent ones, within these steps.
_PATIENCE, _SHORTEST_WAIT, _LONGEST_WAIT = 8, 512, 4096
_SHORT_LIMIT = 1000  # a time limit up to this is always waited for


class Finished(NamedTuple):
    """The episodes that have ended in a rollout, on all devices."""

    returns: RunningMoments
    mean_length: Array

    @classmethod
    def of(cls, trajectory: Trajectory, genes: Array, axis: str | None) -> "Finished":
        """Those of the `genes` that are marked."""
        ends, lengths = trajectory.finished & genes, trajectory.time.astype(jnp.float32) + 1
        returns = RunningMoments.of(trajectory.episode_return, ends, None, axis)
        steps = pooled_sum(lengths.sum(where=ends), axis)
        return cls(returns, steps / jnp.maximum(returns.count, 1))


class Scores(struct.PyTreeNode):
    """The returns so far, alike on all devices."""

    # The means of the latest generation in which an episode ended.
    episode_return: Array = stored("episode_return")
    episode_length: Array = stored("episode_length")
    fitness: Array = stored("fitness")  # [genes]: the mean of recent rounds since a selection
    recent: Array = stored("recent")  # [RECENT_ROUNDS, genes]: each round's, the latest first
    rounds: Array = stored("rounds")  # how many have closed since the last selection
    age: Array = stored("age")  # generations since the last selection

    @classmethod
    def empty(cls, genes: int) -> "Scores":
        unknown, zero = jnp.full(genes, jnp.nan, jnp.float32), jnp.zeros((), jnp.int32)
        recent = jnp.zeros((RECENT_ROUNDS, genes), jnp.float32)
        return cls(unknown[0], unknown[0], unknown, recent, zero, zero)

    def with_latest(self, finished: Finished) -> "Scores":
        some = finished.returns.count > 0
        return self.replace(
            episode_return=jnp.where(some, finished.returns.mean, self.episode_return),
            episode_length=jnp.where(some, finished.mean_length, self.episode_length),
        )

    def metrics(self, finished: Finished) -> dict[str, Array]:
        means = {"episode_return": self.episode_return, "episode_length": self.episode_length}
        return means | {"episodes": finished.returns.count}

    def after_selection(self, selected: Array) -> "Scores":
        """Forget the rounds of genes that have changed. Their fitness shows until the next ends."""
        return self.replace(
            rounds=jnp.where(selected, 0, self.rounds), age=jnp.where(selected, 0, self.age)
        )


class Round(struct.PyTreeNode):
    """What each environment has gathered in the round that is under way."""

    returns: Array = stored("returns")  # [environments, genes, episodes]
    reward: Array = stored("reward")  # [environments, genes]: all of it


class Scoring(NamedTuple):
    """The rules of the rounds."""

    in_rounds: bool  # or there are none, and every gene has the run's return
    episodes: int  # for each environment
    same_starts: bool
    function: Callable[[Array], Array] | None  # the user's
    time_limit: Any
    axis: str | None

    def first_round(self, shape: tuple[int, ...]) -> Round:
        return Round(jnp.zeros((*shape, self.episodes), jnp.float32), jnp.zeros(shape, jnp.float32))

    def score(
        self, scores: Scores, tally: Round, rollout: RolloutState, steps: Trajectory, key: Array
    ) -> tuple[Scores, Round, RolloutState, Array]:
        """Take in the episodes that `steps` finish. Also returns whether a round has closed."""
        if not self.in_rounds:
            scores = scores.replace(fitness=jnp.full_like(scores.fitness, scores.episode_return))
            return scores, tally, rollout, jnp.array(False)

        places = jnp.arange(self.episodes)
        ends_here = steps.ended[..., None] & (steps.episode[..., None] == places)
        returns = jnp.where(steps.finished, steps.episode_return, jnp.nan)
        tally = Round(
            returns=tally.returns + jnp.where(ends_here, returns[..., None], 0.0).sum(axis=0),
            reward=tally.reward + steps.reward.sum(axis=0),
        )
        unfinished = rollout.episode[..., None] <= places
        awaited = unfinished.any(axis=-1) & (rollout.time <= self._patience(scores.episode_length))
        closed = pooled_sum(awaited.sum(), self.axis) == 0
        # An overdue episode scores what its environment has earned during the round.
        returns = jnp.where(unfinished, tally.reward[..., None], tally.returns)

        recent = jnp.concatenate([self._fitness(returns)[None], scores.recent[:-1]])
        fitness = recent.mean(axis=0, where=jnp.arange(RECENT_ROUNDS)[:, None] <= scores.rounds)
        scores = scores.replace(
            fitness=jnp.where(closed, fitness, scores.fitness),
            recent=jnp.where(closed, recent, scores.recent),
            rounds=scores.rounds + closed,
            age=scores.age + 1,
        )
        # Episodes under way become number −1 of the next round, which does not count them: their
        # starts differ between genes, and their genes may be about to change.
        fresh_keys = start_keys(key, rollout.episode.shape, self.same_starts)
        rollout = rollout.replace(
            episode=jnp.where(closed, -1, rollout.episode),
            start_key=jnp.where(closed, fresh_keys, rollout.start_key),
        )
        return scores, jax.tree.map(lambda x: jnp.where(closed, 0.0, x), tally), rollout, closed

    def _patience(self, length: Array) -> Array:
        """The steps after which an episode is no longer waited for. `length` is NaN at first."""
        patience = jnp.nan_to_num(_PATIENCE * length, nan=jnp.inf)
        patience = jnp.clip(patience, _SHORTEST_WAIT, _LONGEST_WAIT)
        if self.time_limit is None:
            return patience
        return jnp.where(self.time_limit <= _SHORT_LIMIT, _LONGEST_WAIT, patience)

    def _fitness(self, returns: Array) -> Array:
        """Each gene's, from returns of shape [environments, genes, episodes]."""
        by_gene = gathered(returns, self.axis).swapaxes(0, 1).reshape(returns.shape[1], -1)
        means = jnp.nanmean(by_gene, axis=1)  # an episode that was lost to a NaN does not count
        if self.function is None:
            return means
        filled = jnp.where(jnp.isnan(by_gene), means[:, None], by_gene)
        return self.function(filled).astype(jnp.float32)
