"""The best policy: the latest one, unless the run has clearly done better before.

The highest of many noisy returns is mostly luck. So returns are compared in blocks of episodes,
each with its standard error.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.fitness import reported
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.data.rollout import Trajectory
from epo_jax.ops.collectives import pooled_sum
from epo_jax.ops.statistics import RunningMoments

_BLOCK = 16  # episodes from different starts
_ERRORS = 3.0  # one outlier moves a mean by one standard error, so it can set no record


class Record(struct.PyTreeNode):
    """The block of episodes whose mean has the highest lower bound."""

    policy: Policy  # the one that played its last generation
    episode_return: Array
    lower_bound: Array
    stands: Array  # whether the latest block's upper bound lies below that
    block: RunningMoments  # of the returns in the block that is being filled

    @classmethod
    def none(cls, policy: Policy) -> "Record":
        lowest = jnp.float32(-jnp.inf)
        return cls(policy, lowest, lowest, jnp.array(False), _empty_block())

    def best(self, latest: Policy) -> Policy:
        return jax.lax.cond(self.stands, lambda: self.policy, lambda: latest)


def challenge(plan: Plan, record: Record, policy: Policy, window: Trajectory) -> Record:
    """Take in the episodes that `policy` has just finished."""
    config = plan.config
    returns, finished = reported(plan, window)
    total, count = pooled_sum((returns.sum(where=finished), finished.sum()), plan.axis)
    mean = total / jnp.maximum(count, 1)
    squares = pooled_sum(jnp.square(returns - mean).sum(where=finished), plan.axis)
    block = record.block.merge(mean - record.block.mean, squares / jnp.maximum(count, 1), count)

    starts = block.count / (finished.shape[-1] if config.same_starts else 1)
    full = starts >= _BLOCK
    margin = _ERRORS * jnp.sqrt(block.variance / jnp.maximum(starts, 1))
    stands = jnp.where(full, block.mean + margin < record.lower_bound, record.stands)
    rival = Record(policy, block.mean, block.mean - margin, stands, block)
    beaten = full & (rival.lower_bound >= record.lower_bound)
    record = jax.lax.cond(beaten, lambda: rival, lambda: record)
    block = jax.tree.map(lambda new, old: jnp.where(full, new, old), _empty_block(), block)
    return record.replace(stands=stands, block=block)


def _empty_block() -> RunningMoments:
    return RunningMoments(*jnp.zeros(3, jnp.float32))
