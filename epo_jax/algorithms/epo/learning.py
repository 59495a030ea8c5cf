"""Epochs of minibatch gradient steps on one generation's batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from epo_jax.algorithms.epo.optimizers import moving_average, optimizer
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.targets import Batch
from epo_jax.ops.policy_losses import POLICY_LOSSES, normalize_advantages
from epo_jax.ops.pooling import pooled_mean
from epo_jax.ops.randomness import partitions
from epo_jax.ops.values import ValueRange
from epo_jax.policy import Policy

Metrics = dict[str, Array]


class Learner(struct.PyTreeNode):
    """What learning remembers, besides the policy."""

    optimizer_states: dict[str, Any]
    average_critic: tuple[Any, ValueRange] | None  # weights mean nothing without their range
    updates: Array

    @classmethod
    def start(cls, plan: Plan, policy: Policy) -> "Learner":
        states = {name: optimizer(plan, 0).init(part) for name, part in policy.params.items()}
        average = None if plan.config.critic_ema is None else _critic_of(policy)
        return cls(states, average, jnp.zeros((), jnp.int32))

    def valuing(self, policy: Policy) -> Policy:
        """The policy with the critic that values rollouts: the averaged one, if there is one."""
        if self.average_critic is None:
            return policy
        critic, value_range = self.average_critic
        return policy.replace(params=policy.params | {"critic": critic}, value_range=value_range)


def loss(plan: Plan, policy: Policy, minibatch: Batch) -> tuple[Array, Metrics]:
    config = plan.config
    # In hundredths of the value range, so that no constant below depends on the reward's scale.
    advantages = minibatch.advantage / policy.value_range.width * 100
    if config.normalize_advantages:
        advantages = normalize_advantages(advantages, plan.axis)

    distribution = policy.distribution(minibatch.observation)
    log_ratio = distribution.log_prob(minibatch.action) - minibatch.log_prob
    policy_loss = POLICY_LOSSES[config.policy_loss](log_ratio, advantages, config.clip).mean()
    entropy = distribution.entropy().mean()

    outputs = policy.critic_outputs(minibatch.observation)
    value_loss = policy.value_range.loss(outputs, minibatch.target).mean()

    return policy_loss - config.entropy_weight * entropy + value_loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": (jnp.expm1(log_ratio) - log_ratio).mean(),
    }


def gradients(plan: Plan, policy: Policy, minibatch: Batch) -> tuple[dict[str, Any], Metrics]:
    """The gradient over all devices' shares of a minibatch, and this device's metrics."""

    def loss_of(params: dict[str, Any]) -> tuple[Array, Metrics]:
        return loss(plan, policy.replace(params=params), minibatch)

    grads, metrics = jax.grad(loss_of, has_aux=True)(policy.params)
    return pooled_mean(grads, plan.axis), metrics


def minibatch_indices(plan: Plan, key: Array) -> Array:
    """[epochs × minibatches, samples]: places among one gene's time × environments steps."""
    steps = plan.config.rollout_length * plan.envs
    return jnp.concatenate(partitions(key, steps, plan.minibatches, plan.config.epochs))


def learn(
    plan: Plan, policy: Policy, learner: Learner, batch: Batch, key: Array, generation: Array
) -> tuple[Policy, Learner, Metrics]:
    """Every minibatch holds equally many samples of each gene, grouped by gene."""
    policy = policy.replace(value_range=policy.value_range.cover(batch.target, plan.axis))
    adamw = optimizer(plan, generation)
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

    def update(carry: tuple[Any, Learner], places: Array) -> tuple[tuple[Any, Learner], Metrics]:
        params, learner = carry
        minibatch = jax.tree.map(lambda x: x[places], rows)
        grads, metrics = gradients(plan, policy.replace(params=params), minibatch)

        params, states = dict(params), dict(learner.optimizer_states)
        for name in params:
            change, states[name] = adamw.update(grads[name], states[name], params[name])
            params[name] = optax.apply_updates(params[name], change)

        average = learner.average_critic
        if plan.config.critic_ema is not None:
            current = _critic_of(policy.replace(params=params))
            average = moving_average(average, current, learner.updates, plan.config.critic_ema)
        return (params, Learner(states, average, learner.updates + 1)), metrics

    start = policy.params, learner
    (params, learner), metrics = jax.lax.scan(update, start, minibatch_indices(plan, key))
    metrics = pooled_mean(jax.tree.map(jnp.mean, metrics), plan.axis)
    return policy.replace(params=params), learner, metrics


def _critic_of(policy: Policy) -> tuple[Any, ValueRange]:
    return policy.params["critic"], policy.value_range
