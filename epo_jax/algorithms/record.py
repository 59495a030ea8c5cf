"""The best policy: the latest one, unless the run has clearly done better before.

The highest of many noisy returns is mostly luck. So returns are compared in blocks of episodes,
each with its standard error.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.trainer import Record
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.trees import where

_BLOCK = 16  # episodes from different starts
_ERRORS = 3.0  # one outlier moves a mean by one standard error, so it can set no record


def challenge(
    record: Record, block: RunningMoments, policy: Policy, returns: RunningMoments, alike: ArrayLike
) -> tuple[Record, RunningMoments]:
    """Add the `returns` that `policy` has just had to the `block` that is being filled.

    Each start has been played `alike` times.
    """
    block = block.merge(returns.mean - block.mean, returns.variance, returns.count)
    starts = block.count / alike
    full = starts >= _BLOCK
    margin = _ERRORS * jnp.sqrt(block.variance / jnp.maximum(starts, 1))
    stands = jnp.where(full, block.mean + margin < record.lower_bound, record.stands)
    rival = Record(policy, block.mean, block.mean - margin, stands)
    beaten = full & (rival.lower_bound >= record.lower_bound)
    record = jax.lax.cond(beaten, lambda: rival, lambda: record)
    return record.replace(stands=stands), where(full, RunningMoments.empty(), block)
