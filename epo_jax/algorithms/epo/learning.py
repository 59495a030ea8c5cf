"""Epochs of minibatch gradient steps on one generation's batch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.addons.protocol import AddOnState
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import Metrics
from epo_jax.algorithms.epo.losses import loss, scaled_advantages
from epo_jax.algorithms.epo.optimizers import adapted, moving_average, optimizer, scheduled
from epo_jax.algorithms.epo.plan import Plan, is_recurrent
from epo_jax.algorithms.epo.targets import Batch
from epo_jax.networks.heads import bound_deviation
from epo_jax.ops.collectives import pooled_mean
from epo_jax.ops.linalg import unit
from epo_jax.ops.outliers import RangeEvidence
from epo_jax.ops.randomness import partitions
from epo_jax.ops.values import ValueRange

ParamGroups = dict[str, Any]
"""Weights or their gradients, under the name of the part whose optimiser they belong to."""

_FEWEST_ROWS = 8  # a smaller minibatch has no mean and deviation to speak of


class Weights(NamedTuple):
    """The networks, with the ranges that give the critics' outputs their meaning."""

    params: ParamGroups
    value_range: ValueRange
    average_critic: tuple[ParamGroups, ValueRange] | None


class Learner(struct.PyTreeNode):
    """What learning remembers, besides the policy."""

    optimizer_states: ParamGroups
    addons: dict[str, AddOnState]
    average_critic: tuple[ParamGroups, ValueRange] | None
    updates: Array
    pace: Array  # the factor on all step sizes
    range_evidence: RangeEvidence
    trial: Weights | None  # learn from a large reward until it recurs. None for a fixed range

    @classmethod
    def start(cls, plan: Plan, policy: Policy, addons: dict[str, AddOnState]) -> "Learner":
        parts = trainable(plan, policy, addons)
        states = {name: optimizer(plan.config, name).init(part) for name, part in parts.items()}
        average = None if plan.config.critic_ema is None else _critic_of(policy)
        updates, pace = jnp.zeros((), jnp.int32), jnp.ones((), jnp.float32)
        learner = cls(states, addons, average, updates, pace, RangeEvidence.none(), None)
        return learner.replace(trial=None if policy.value_range.fixed else learner.weights(policy))

    def weights(self, policy: Policy) -> Weights:
        return Weights(policy.params, policy.value_range, self.average_critic)

    def valuing(self, policy: Policy) -> Policy:
        """The policy with the critic that values rollouts: the averaged one, if there is one."""
        if self.average_critic is None:
            return policy
        parts, value_range = self.average_critic
        return policy.replace(params=policy.params | parts, value_range=value_range)


def trainable(plan: Plan, policy: Policy, addons: dict[str, AddOnState]) -> ParamGroups:
    config = plan.config
    frozen = policy.encoders.values() if config.freeze_encoder else ()
    parts = {name: part for name, part in policy.params.items() if name not in frozen}
    parts |= {name: own.params for name, own in addons.items() if own.params is not None}
    return parts | ({"genes": policy.genes} if config.gene_learning else {})


def with_parts(
    policy: Policy, addons: dict[str, AddOnState], parts: ParamGroups
) -> tuple[Policy, dict[str, AddOnState]]:
    """The inverse of `trainable`."""
    params = {name: parts.get(name, part) for name, part in policy.params.items()}
    addons = {name: own._replace(params=parts.get(name)) for name, own in addons.items()}
    return policy.replace(params=params, genes=parts.get("genes", policy.genes)), addons


def gradients(
    plan: Plan, policy: Policy, addons: dict[str, AddOnState], *data: Any
) -> tuple[ParamGroups, Metrics]:
    """The gradient of `loss` and its metrics, over all devices' shares of a minibatch."""

    def loss_of(parts: ParamGroups) -> tuple[Array, Metrics]:
        return loss(plan, *with_parts(policy, addons, parts), *data)

    return pooled_mean(jax.grad(loss_of, has_aux=True)(trainable(plan, policy, addons)), plan.axis)


def minibatch_indices(plan: Plan, key: Array) -> Array:
    """[epochs × minibatches, samples]: places among one gene's steps, or among its sequences."""
    count = plan.envs * (1 if is_recurrent(plan.config) else plan.config.rollout_length)
    return jnp.concatenate(partitions(key, count, plan.minibatches, plan.config.epochs))


def learn(
    plan: Plan, policy: Policy, learner: Learner, batch: Batch, key: Array, generation: Array
) -> tuple[Policy, Learner, Metrics]:
    """Every minibatch holds equally many samples of each gene, grouped by gene."""
    config = plan.config
    targets = batch.target if batch.trusted is None else jnp.where(batch.trusted, batch.target, 0)
    policy = policy.replace(value_range=policy.value_range.cover(targets, plan.axis))
    addons = learner.addons

    def update(
        carry: tuple[ParamGroups, Learner, Array], drawn: tuple[Array, ...]
    ) -> tuple[Any, Metrics]:
        parts, learner, kl = carry
        index, places, advantages = drawn
        minibatch = jax.tree.map(functools.partial(take, places), batch)
        data = minibatch, advantages, jax.random.fold_in(key, index)
        grads, metrics = gradients(plan, *with_parts(policy, addons, parts), *data)
        parts, learner = _descend(plan, parts, grads, learner)
        if config.critic_ema is not None:
            current = _critic_of(with_parts(policy, addons, parts)[0])
            average = moving_average(
                learner.average_critic, current, learner.updates, config.critic_ema
            )
            learner = learner.replace(average_critic=average)
        if config.schedule == "kl":
            kl, last = kl + metrics["kl"] / plan.minibatches, (index + 1) % plan.minibatches == 0
            pace = jnp.where(last, adapted(config, learner.pace, kl), learner.pace)
            learner, kl = learner.replace(pace=pace), jnp.where(last, 0.0, kl)
        return (parts, learner.replace(updates=learner.updates + 1), kl), metrics

    def take(places: Array, x: Array) -> Array:
        if is_recurrent(config):
            return x[:, places]
        return x.reshape(len(x) * plan.envs, -1)[places].reshape(len(places), *x.shape[2:])

    indices = minibatch_indices(plan, key)
    # For all minibatches at once, so that devices meet only once in each gradient step.
    scale = functools.partial(scaled_advantages, plan, policy)
    if batch.advantage.size * plan.devices >= _FEWEST_ROWS * plan.minibatches:
        advantages = jax.vmap(lambda places: scale(take(places, batch.advantage)))(indices)
    else:
        advantages = jax.vmap(take, (0, None))(indices, scale(batch.advantage))
    learner = learner.replace(addons={}, pace=scheduled(plan, generation, learner.pace))
    start = trainable(plan, policy, addons), learner, jnp.zeros((), jnp.float32)
    drawn = jnp.arange(len(indices)), indices, advantages
    (parts, learner, _), metrics = jax.lax.scan(update, start, drawn)

    if config.unit_genes and config.gene_learning:
        parts["genes"] = unit(parts["genes"])
    policy, addons = with_parts(policy, addons, parts)
    metrics = jax.tree.map(jnp.mean, metrics) | {
        "learning_rate": learner.pace * config.learning_rate
    }
    return policy, learner.replace(addons=addons), metrics


def _descend(
    plan: Plan, parts: ParamGroups, grads: ParamGroups, learner: Learner
) -> tuple[ParamGroups, Learner]:
    parts, states = dict(parts), dict(learner.optimizer_states)
    for name, weights in parts.items():
        change, states[name] = optimizer(plan.config, name).update(
            grads[name], states[name], weights
        )
        parts[name] = jax.tree.map(lambda w, d: w + learner.pace * d, weights, change)
    parts["actor"] = bound_deviation(parts["actor"])
    return parts, learner.replace(optimizer_states=states)


def _critic_of(policy: Policy) -> tuple[ParamGroups, ValueRange]:
    names = ["critic", *([policy.encoders["critic"]] if "critic" in policy.encoders else [])]
    return {name: policy.params[name] for name in names}, policy.value_range
