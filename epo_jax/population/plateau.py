"""Whether returns have gone flat, and whether a gene has since found something better.

Returns are judged in blocks of a few episodes for each gene. No episode is waited for.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.trajectory import Trajectory
from epo_jax.naming import stored
from epo_jax.ops.lineage import Lineage
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.trees import where
from epo_jax.population.traits import Traits

_EPISODES = 4  # of each gene on average, in a block
_ERRORS = 3.0  # one outlier moves a mean by one standard error, so it can move no bound
_RISE = 0.01  # of the progress so far
_ROUNDING = 1e-5  # a deviation this small beside the mean is none


class Verdict(NamedTuple):
    """Of a block. While it is being filled, neither holds."""

    flat: Array
    beaten: Array
    winner: Array


class Returns(struct.PyTreeNode):
    block: RunningMoments = stored("block")  # [genes]
    fitness: Array = stored("fitness")  # [genes]: the block's means, or else the last known
    age: Array = stored("age")  # [genes]: steps since each was born
    # Of the blocks' means while all genes were plain. The first two are bounds, on the safe side.
    lowest: Array = stored("lowest")
    highest: Array = stored("highest")
    latest: Array = stored("latest")
    mark: Array = stored("mark")  # the highest, when it last rose by enough to count
    marked: Array = stored("marked")  # the share of the run that was done by then

    @classmethod
    def none(cls, genes: int) -> "Returns":
        zeros, infinity = jnp.zeros(genes, jnp.float32), jnp.float32(jnp.inf)
        means = {"lowest": infinity, "highest": -infinity, "latest": infinity, "mark": -infinity}
        return cls(RunningMoments.empty((genes,)), zeros + jnp.nan, zeros, **means, marked=zeros[0])

    @property
    def progress(self) -> Array:
        return jnp.maximum(self.highest - self.lowest, 0)

    def after(self, steps: Trajectory, plain: Array, axis: str | None) -> "Returns":
        """With the episodes that `steps` finish, if their gene played them from the start."""
        length = len(steps.time)
        own = steps.finished & (steps.time <= self.age + jnp.arange(length)[:, None, None])
        new = RunningMoments.of(steps.episode_return, own, (0, 1), axis)
        block = self.block.merge(new.mean - self.block.mean, new.variance, new.count)
        means = _by_policy(block, plain)
        fitness = jnp.where(means.count > 0, means.mean, self.fitness)
        return self.replace(block=block, fitness=fitness, age=self.age + length)

    def judged(self, plain: Array, done: Array, traits: Traits) -> tuple["Returns", Verdict]:
        """Close the block if it is full. This share of the run is `done`."""
        full = self.block.count.sum() >= _EPISODES * len(plain)
        means = _by_policy(self.block, plain)
        errors = _ERRORS * jnp.sqrt(means.variance / jnp.maximum(means.count - 1, 1))
        after = where(full & plain.all(), self._noting(means.mean[0], errors[0], done), self)

        allowed = traits.flat * after.progress + _ROUNDING * jnp.abs(means.mean[0])
        flat = (jnp.sqrt(means.variance[0]) <= allowed) & (done - after.marked >= traits.patience)
        bounds = jnp.where(means.count > 1, means.mean - errors, -jnp.inf)
        beaten = bounds.max() > self.latest + traits.margin * self.progress
        verdict = Verdict(full & flat, full & beaten, bounds.argmax())
        return after.replace(
            block=where(full, RunningMoments.empty(plain.shape), self.block)
        ), verdict

    def inherited(self, lineage: Lineage) -> "Returns":
        """A child shows its parent's fitness until it has finished an episode."""
        return self.replace(
            block=where(lineage.replaced, RunningMoments.empty(self.age.shape), self.block),
            fitness=lineage.inherit(self.fitness),
            age=jnp.where(lineage.replaced, 0.0, self.age),
        )

    def _noting(self, mean: Array, errors: Array, done: Array) -> "Returns":
        lowest = jnp.minimum(self.lowest, mean + errors)
        highest = jnp.maximum(self.highest, mean - errors)
        noted = self.replace(lowest=lowest, highest=highest, latest=mean)
        rose = highest > self.mark + _RISE * noted.progress
        return where(rose, noted.replace(mark=highest, marked=jnp.float32(done)), noted)


def _by_policy(block: RunningMoments, plain: Array) -> RunningMoments:
    """The plain genes are one policy, so each of them gets all their episodes."""
    counts = jnp.where(plain, block.count, 0.0)
    shares = counts / jnp.maximum(counts.sum(), 1)
    mean = (shares * block.mean).sum()
    variance = (shares * (block.variance + jnp.square(block.mean - mean))).sum()
    pooled = RunningMoments(mean, variance, counts.sum())
    return jax.tree.map(lambda of_all, own: jnp.where(plain, of_all, own), pooled, block)
