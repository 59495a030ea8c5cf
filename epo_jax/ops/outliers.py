"""Telling a glitch from a rare but real number, by how often its like is seen."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.naming import stored
from epo_jax.ops.collectives import pooled_max, pooled_sum
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange

GLITCH_RATE = 5e-5
"""What comes up less often than this, in each step, does not set a scale."""

_WITNESSES = 3  # separate sightings that make a size real
_DEVIATIONS = 30.0  # a glitch in 100,000 steps then adds 1% to a variance
_WIDTHS = 3.0  # how far past the value range a reward counts
_TREASURE = 100.0  # how much further a reward on trial counts
_FIRST_TRIAL, _LATER_TRIALS = 60_000, 20_000  # steps: less once a glitch has been seen through
_RECURRING = 6  # sightings, beyond those that glitches would explain
_USED_SHARE = 1 / 16  # values that stay within this share of the range use 3 of its 64 bins
_IDLE_STEPS = 2048  # longer than the lull between two rewards in most episodes


def observation_reach(
    moments: RunningMoments, peaks: Array, steps: Array | int, axis_name: str | None = None
) -> Array:
    """How far from the mean each feature may count in the running statistics.

    `peaks`, [periods, environments, features], are the largest distances from the mean over
    `steps` steps. The reach is 30 deviations, unless several environments pass that in every
    period. For a feature without a deviation so far, any periods will do.

    >>> moments = RunningMoments(jnp.zeros(2), jnp.ones(2), jnp.array(9.0))
    >>> peaks = jnp.array([[[1.0, 100.0], [1e9, 100.0], [1.0, 100.0]]])
    >>> observation_reach(moments, peaks, steps=99).round().tolist()
    [30.0, 1000.0]
    """
    usual = jnp.where(moments.count > 0, _DEVIATIONS * jnp.sqrt(moments.variance), 0.0)
    beyond = peaks > usual
    sightings, inverses, environments = pooled_sum(
        (beyond.sum(axis=1), jnp.where(beyond, 1 / peaks, 0.0).sum(axis=(0, 1)), peaks.shape[1]),
        axis_name,
    )
    needed = jnp.minimum(_WITNESSES + jnp.floor(GLITCH_RATE * steps), environments)
    real = jnp.where(usual > 0, sightings.min(axis=0), sightings.sum(axis=0)) >= needed
    # A harmonic mean, which a glitch among the real sightings cannot raise.
    return jnp.where(real, 10 * sightings.sum(axis=0) / inverses, usual)


class RangeEvidence(struct.PyTreeNode):
    """What speaks for a wider value range, and for a narrower one."""

    # Recent rewards far beyond it, less those that glitches would explain.
    sightings: Array = stored("sightings")
    trial_steps: Array = stored("trial_steps")  # left for such a reward to recur
    failed_trials: Array = stored("failed_trials")
    # How long each environment's values have kept to a sliver of it.
    idle_steps: Array = stored("idle_steps")

    @classmethod
    def none(cls) -> "RangeEvidence":
        return cls(*jnp.zeros(4, jnp.float32))

    @property
    def recurring(self) -> Array:
        return self.sightings >= _RECURRING


def screen_rewards(
    rewards: Array, value_range: ValueRange, evidence: RangeEvidence, axis_name: str | None = None
) -> tuple[Array, Array, RangeEvidence]:
    """The rewards to learn from, and which [environments, genes] may widen the value range.

    `rewards` are [time, environments, genes]. One beyond three widths of the range may be a
    glitch, or a treasure that recurs only if it is learnt from. So it counts, but starts a trial.
    Each trial that fails raises the sightings that the next one needs. With too few, the reward
    is clipped and leaves the range alone.
    """
    peaks = jnp.abs(rewards).max(axis=0)
    paid = peaks > 0
    logs, count, rows = pooled_sum(
        (jnp.where(paid, jnp.log(peaks), 0.0).sum(), paid.sum(), len(peaks)), axis_name
    )
    # The first rewards set the scale by their geometric mean, which one glitch hardly moves.
    width = value_range.high - value_range.low
    bound = _WIDTHS * jnp.where(width > 0, width, jnp.exp(logs / jnp.maximum(count, 1)))
    beyond = peaks > bound
    # Genes can share their starts, and so a glitch: an environment counts once.
    seen = pooled_sum(beyond.any(axis=1).sum(), axis_name)
    steps = float(len(rewards) * peaks.shape[1]) * rows
    explained = jnp.minimum(GLITCH_RATE * steps, rows / 2)
    sightings = jnp.clip(evidence.sightings + seen - explained, 0, _RECURRING + 2)

    on_trial, recurring = evidence.trial_steps > 0, sightings >= _RECURRING
    counts = (seen > 0) & (on_trial | recurring | (sightings > evidence.failed_trials / 2))
    length = jnp.where(evidence.failed_trials > 0, _LATER_TRIALS, _FIRST_TRIAL)
    renewed = counts & (sightings > 0)
    left = jnp.where(renewed, length, jnp.maximum(evidence.trial_steps - steps, 0))
    evidence = evidence.replace(
        sightings=sightings,
        trial_steps=jnp.where(recurring, 0.0, left),
        failed_trials=evidence.failed_trials + (on_trial & (left == 0)),
    )
    bound = jnp.where(counts, _TREASURE * bound, bound)
    return jnp.clip(rewards, -bound, bound), counts | ~beyond, evidence


def narrow_if_idle(
    value_range: ValueRange,
    evidence: RangeEvidence,
    rewards: Array,
    targets: Array,
    axis_name: str | None = None,
) -> tuple[ValueRange, RangeEvidence, Array]:
    """Start the range again from these rewards, once targets have long used a sliver of it.

    That undoes an outlier which came before any usual reward. Arrays are [time, ...]. Also returns
    whether it happened.
    """
    using = jnp.abs(targets).max(axis=0) > _USED_SHARE * value_range.width
    used, envs = pooled_sum((using.sum(), using.size), axis_name)
    idle_steps = jnp.maximum(evidence.idle_steps + len(targets) - used / (GLITCH_RATE * envs), 0)
    below, above = jnp.maximum(pooled_max(jnp.stack([-rewards.min(), rewards.max()]), axis_name), 0)
    again = (idle_steps >= _IDLE_STEPS) & (used == 0) & (below + above > 0)
    value_range = value_range.replace(
        low=jnp.where(again, -below, value_range.low),
        high=jnp.where(again, above, value_range.high),
    )
    return value_range, evidence.replace(idle_steps=jnp.where(again, 0.0, idle_steps)), again
