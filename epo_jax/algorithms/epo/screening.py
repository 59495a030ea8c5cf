"""Where a generation keeps bad numbers out of its statistics, and counts them."""

import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.learning import Learner, Weights
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.state import State
from epo_jax.algorithms.epo.targets import Batch
from epo_jax.data.rollout import Trajectory, where
from epo_jax.ops.collectives import pooled_max, pooled_sum
from epo_jax.ops.outliers import narrow_if_idle, observation_reach, screen_rewards
from epo_jax.ops.values import ValueRange

_FEWEST_LOSSES = 16  # in a row, before a run with few environments gives up
_OWN_ENDINGS = 8  # so many episodes that the environment itself ended count as one such loss
_LONG_EPISODE = 1000  # steps: an episode that gets this far shows that the environment works


def resume_trial(policy: Policy, learner: Learner) -> tuple[Policy, Learner]:
    """During a trial, a copy of the weights plays and learns, and the policy's own wait."""
    if learner.trial is None:
        return policy, learner
    on_trial = learner.range_evidence.trial_steps > 0
    return _with(policy, learner, where(on_trial, learner.trial, learner.weights(policy)))


def screen(
    plan: Plan, value_range: ValueRange, learner: Learner, batch: Batch
) -> tuple[Learner, Batch]:
    """Clip the rewards that lie far outside a value range that follows the returns."""
    if value_range.fixed:
        return learner, batch
    rewards, trusted, evidence = screen_rewards(
        batch.steps.reward, value_range, learner.range_evidence, plan.axis
    )
    batch = batch.replace(reward=rewards, trusted=jnp.broadcast_to(trusted, rewards.shape))
    return learner.replace(range_evidence=evidence), batch


def settle(
    plan: Plan, policy: Policy, learner: Learner, batch: Batch, before: State
) -> tuple[Policy, Learner]:
    """Narrow a range that is far too wide. Keep what a trial has learnt once its reward recurs."""
    if learner.trial is None:
        return policy, learner
    value_range, evidence, narrowed = narrow_if_idle(
        policy.value_range, learner.range_evidence, batch.rewards, batch.target, plan.axis
    )
    learnt = learner.weights(policy)._replace(value_range=value_range)
    if learnt.average_critic is not None:  # or its values would widen the range at once
        critic, averaged = learnt.average_critic
        learnt = learnt._replace(average_critic=(critic, where(narrowed, value_range, averaged)))
    tried = (evidence.trial_steps > 0) | (before.learner.range_evidence.trial_steps > 0)
    kept = where(tried & ~evidence.recurring, before.learner.weights(before.policy), learnt)
    return _with(policy, learner.replace(range_evidence=evidence, trial=learnt), kept)


def _with(policy: Policy, learner: Learner, weights: Weights) -> tuple[Policy, Learner]:
    policy = policy.replace(params=weights.params, value_range=weights.value_range)
    return policy, learner.replace(average_critic=weights.average_critic)


def observe(plan: Plan, policy: Policy, window: Trajectory) -> Policy:
    """Update the observation statistics: after learning, which must see what acting saw."""
    moments, seen = policy.observation_moments, window.observation
    if moments is None:
        return policy
    reach = None
    if seen.dtype != jnp.uint8:  # a byte cannot be far off
        distances, middle = jnp.abs(seen - moments.mean), len(seen) // 2
        halves = distances[: max(middle, 1)], distances[middle:]
        # Genes can share their starts, and so a glitch: an environment counts once.
        peaks = jnp.stack([half.max(axis=0).max(axis=1) for half in halves])
        reach = observation_reach(moments, peaks, plan.steps_per_generation, plan.axis)
    return policy.replace(observation_moments=moments.update(seen, plan.axis, reach))


def count_losses(plan: Plan, streak: Array, window: Trajectory) -> tuple[Array, Array, Array]:
    """The episodes lost to a NaN or an infinity, their streak, and a fault if all are being lost.

    A simulator that ends an episode when it blows up is given more tries than a silent one.
    """
    lost = window.lost > 0
    weight = jnp.where(window.terminated, 1 / _OWN_ENDINGS, 1.0).astype(jnp.float32)
    sound = window.finished | (window.time >= _LONG_EPISODE)
    count, added, worked = pooled_sum((lost.sum(), weight.sum(where=lost), sound.sum()), plan.axis)
    streak = jnp.where(worked > 0, 0.0, streak + added)
    hopeless = streak >= max(_FEWEST_LOSSES, window.time[0].size * plan.devices)
    source = pooled_max(window.lost.max().astype(jnp.int32), plan.axis)
    return count, streak, jnp.where(hopeless, source, 0)
