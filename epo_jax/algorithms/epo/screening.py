"""Where a generation keeps bad numbers out of its statistics, and counts them."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.agents.trajectory import Trajectory
from epo_jax.algorithms.epo.averaging import CriticCopy
from epo_jax.algorithms.epo.learning import Learner
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.data.batch import Batch
from epo_jax.naming import stored
from epo_jax.ops.collectives import pooled_max, pooled_sum
from epo_jax.ops.outliers import RangeEvidence, narrow_if_idle, observation_reach, screen_rewards
from epo_jax.ops.trees import where
from epo_jax.ops.values import ValueRange

_FEWEST_LOSSES = 16  # in a row, before a run with few environments gives up
_OWN_ENDINGS = 8  # so many episodes that the environment itself ended count as one such loss
_LONG_EPISODE = 1000  # steps: an episode that gets this far shows that the environment works


class Weights(struct.PyTreeNode):
    """The networks, with the ranges that give the critics' outputs their meaning."""

    params: ParamGroups = stored("params")
    value_range: ValueRange = stored("value_range")
    average_critic: CriticCopy | None = stored("average_critic")

    @classmethod
    def of(cls, policy: Policy, learner: Learner) -> "Weights":
        return cls(policy.params, policy.value_range, learner.average_critic)

    def put_in(self, policy: Policy, learner: Learner) -> tuple[Policy, Learner]:
        agent = policy.agent.replace(value_range=self.value_range)
        policy = policy.replace(agent=agent, params=self.params)
        return policy, learner.replace(average_critic=self.average_critic)


class Screen(struct.PyTreeNode):
    """What is known of rewards far outside a value range that follows the returns."""

    evidence: RangeEvidence = stored("evidence")
    # They learn from a large reward until it recurs. None for a fixed range.
    trial: Weights | None = stored("trial")

    @classmethod
    def start(cls, policy: Policy, learner: Learner) -> "Screen":
        trial = None if policy.value_range.fixed else Weights.of(policy, learner)
        return cls(RangeEvidence.none(), trial)

    @property
    def on_trial(self) -> Array:
        return self.evidence.trial_steps > 0


def resume_trial(screen: Screen, policy: Policy, learner: Learner) -> tuple[Policy, Learner]:
    """During a trial, a copy of the weights plays and learns, and the policy's own wait."""
    if screen.trial is None:
        return policy, learner
    return where(screen.on_trial, screen.trial, Weights.of(policy, learner)).put_in(policy, learner)


def clip_rewards(
    plan: Plan, screen: Screen, value_range: ValueRange, batch: Batch
) -> tuple[RangeEvidence, Batch]:
    if screen.trial is None:
        return screen.evidence, batch
    rewards, trusted, evidence = screen_rewards(
        batch.reward, value_range, screen.evidence, plan.axis
    )
    return evidence, batch.replace(reward=rewards, trusted=jnp.broadcast_to(trusted, rewards.shape))


def settle(
    plan: Plan,
    screen: Screen,
    evidence: RangeEvidence,
    before: Weights,
    learnt: Weights,
    batch: Batch,
) -> tuple[Screen, Weights]:
    """Narrow a range that is far too wide. Keep what a trial has learnt once its reward recurs."""
    if screen.trial is None:
        return screen, learnt
    value_range, evidence, narrowed = narrow_if_idle(
        learnt.value_range, evidence, batch.reward, batch.target, plan.axis
    )
    average = plan.critic_average.edit(  # or its values would widen the range at once
        learnt.average_critic,
        lambda critic: critic.replace(value_range=where(narrowed, value_range, critic.value_range)),
    )
    learnt = learnt.replace(value_range=value_range, average_critic=average)
    after = Screen(evidence, learnt)
    unproven = (screen.on_trial | after.on_trial) & ~evidence.recurring
    return after, where(unproven, before, learnt)


def observe(plan: Plan, policy: Policy, trajectory: Trajectory) -> Policy:
    """Update the observation statistics: after learning, which must see what acting saw."""
    moments = policy.observation_moments
    if moments is None:
        return policy
    seen, reach = plan.population.typical(policy.genome, trajectory.observation), None
    if seen.dtype != jnp.uint8:  # a byte cannot be far off
        distances, middle = jnp.abs(seen - moments.mean), len(seen) // 2
        halves = distances[: max(middle, 1)], distances[middle:]
        # Genes can share their starts, and so a glitch: an environment counts once.
        peaks = jnp.stack([half.max(axis=0).max(axis=1) for half in halves])
        reach = observation_reach(moments, peaks, plan.steps_per_generation, plan.axis)
    moments = moments.update(seen, plan.axis, reach)
    return policy.replace(agent=policy.agent.replace(observation_moments=moments))


def count_losses(plan: Plan, streak: Array, steps: Trajectory) -> tuple[Array, Array, Array]:
    """The episodes lost to a NaN or an infinity, their streak, and a fault if all are being lost.

    A simulator that ends an episode when it blows up is given more tries than a silent one.
    """
    lost = steps.lost > 0
    weight = jnp.where(steps.terminated, 1 / _OWN_ENDINGS, 1.0).astype(jnp.float32)
    sound = steps.finished | (steps.time >= _LONG_EPISODE)
    count, added, worked = pooled_sum((lost.sum(), weight.sum(where=lost), sound.sum()), plan.axis)
    streak = jnp.where(worked > 0, 0.0, streak + added)
    hopeless = streak >= max(_FEWEST_LOSSES, steps.time[0].size * plan.devices)
    source = pooled_max(steps.lost.max().astype(jnp.int32), plan.axis)
    return count, streak, jnp.where(hopeless, source, 0)
