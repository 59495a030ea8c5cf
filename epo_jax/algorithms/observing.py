"""Where a rollout's bad numbers are kept out of the statistics, and are counted."""

import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.agents.trajectory import Trajectory
from epo_jax.algorithms.trainer import Trainer
from epo_jax.ops.collectives import pooled_max, pooled_sum
from epo_jax.ops.outliers import observation_reach

_FEWEST_LOSSES = 16  # in a row, before a run with few environments gives up
_OWN_ENDINGS = 8  # so many episodes that the environment itself ended count as one such loss
_LONG_EPISODE = 1000  # steps: an episode that gets this far shows that the environment works


def observe(trainer: Trainer, policy: Policy, seen: Array) -> Policy:
    """Update the observation statistics: after learning, which must see what acting saw."""
    moments = policy.observation_moments
    if moments is None:
        return policy
    reach = None
    if seen.dtype != jnp.uint8:  # a byte cannot be far off
        distances, middle = jnp.abs(seen - moments.mean), len(seen) // 2
        halves = distances[: max(middle, 1)], distances[middle:]
        # Genes can share their starts, and so a glitch: an environment counts once.
        peaks = jnp.stack([half.max(axis=0).max(axis=1) for half in halves])
        steps = seen[..., 0].size * trainer.devices
        reach = observation_reach(moments, peaks, steps, trainer.axis)
    moments = moments.update(seen, trainer.axis, reach)
    return policy.replace(agent=policy.agent.replace(observation_moments=moments))


def count_losses(trainer: Trainer, streak: Array, steps: Trajectory) -> tuple[Array, Array, Array]:
    """The episodes lost to a NaN or an infinity, their streak, and a fault if all are being lost.

    A simulator that ends an episode when it blows up is given more tries than a silent one.
    """
    lost = steps.lost > 0
    weight = jnp.where(steps.terminated, 1 / _OWN_ENDINGS, 1.0).astype(jnp.float32)
    sound = steps.finished | (steps.time >= _LONG_EPISODE)
    count, added, worked = pooled_sum(
        (lost.sum(), weight.sum(where=lost), sound.sum()), trainer.axis
    )
    streak = jnp.where(worked > 0, 0.0, streak + added)
    hopeless = streak >= max(_FEWEST_LOSSES, steps.time[0].size * trainer.devices)
    source = pooled_max(steps.lost.max().astype(jnp.int32), trainer.axis)
    return count, streak, jnp.where(hopeless, source, 0)
