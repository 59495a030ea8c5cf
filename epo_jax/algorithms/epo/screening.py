"""Where a generation keeps outlying rewards from its critic."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.algorithms.epo.averaging import CriticCopy
from epo_jax.algorithms.epo.learning import Learner
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.data.batch import Batch
from epo_jax.naming import stored
from epo_jax.ops.outliers import RangeEvidence, narrow_if_idle, screen_rewards
from epo_jax.ops.trees import where
from epo_jax.ops.values import ValueRange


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
