"""Epochs of minibatch gradient steps on one generation's batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from epo_jax.addons.group import States
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.algorithms.epo.averaging import CriticCopy
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.losses import loss, scaled_advantages
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.schedules import ScheduleState
from epo_jax.algorithms.optimizers import gradient_norms, make_optimizer, muon
from epo_jax.algorithms.trainer import Metrics
from epo_jax.data.batch import Batch
from epo_jax.naming import stored
from epo_jax.ops.collectives import pooled_mean

_FEWEST_ROWS = 8  # a smaller minibatch has no mean and deviation to speak of


class Learner(struct.PyTreeNode):
    """What learning remembers, besides the weights."""

    optimizer_states: ParamGroups = stored("optimizer", foreign=True)
    average_critic: CriticCopy | None = stored("average_critic")
    updates: Array = stored("updates")
    learning_rate_scale: Array = stored("learning_rate_scale")  # the factor on all step sizes

    @classmethod
    def start(cls, plan: Plan, policy: Policy, addons: States) -> "Learner":
        groups = trainable(plan, policy, addons)
        states = {name: optimizer(plan.config, name).init(x) for name, x in groups.items()}
        updates, scale = jnp.zeros((), jnp.int32), jnp.ones((), jnp.float32)
        return cls(states, plan.critic_average.init(policy), updates, scale)


def optimizer(config: Config, group: str) -> optax.GradientTransformation:
    """The optimiser of a network, of the genes or of an add-on. Each clips its own gradient."""
    rate, decay, max_norm = config.learning_rate, config.weight_decay, config.max_grad_norm
    # These two have rates and decays of their own, which only AdamW would honour.
    if addon := config.all_addons.get(group):
        max_norm = max_norm if addon.clipped else None
        return make_optimizer(None, addon.learning_rate, addon.weight_decay, max_norm)
    if group == "genes" and (genes := config.gene_learning):
        return make_optimizer(None, genes.learning_rate, genes.weight_decay, max_norm)
    if group in ("critic", "critic_encoder"):
        rate = rate if config.critic_learning_rate is None else config.critic_learning_rate
        decay = decay if config.critic_weight_decay is None else config.critic_weight_decay
    chosen = muon(rate, decay) if config.muon else config.optimizer
    return make_optimizer(chosen, rate, decay, max_norm)


def trainable(plan: Plan, policy: Policy, addons: States) -> ParamGroups:
    frozen = policy.agent.encoder_groups if plan.config.freeze_encoder else ()
    groups = {name: weights for name, weights in policy.params.items() if name not in frozen}
    groups |= {name: state.params for name, state in addons.items()}
    groups |= plan.population.trainable(policy.genome)
    return {name: weights for name, weights in groups.items() if jax.tree.leaves(weights)}


def with_groups(policy: Policy, addons: States, groups: ParamGroups) -> tuple[Policy, States]:
    """The inverse of `trainable`."""
    params = {name: groups.get(name, weights) for name, weights in policy.params.items()}
    genome = policy.genome.replace(genes=groups.get("genes", policy.genes))
    addons = {name: x.replace(params=groups.get(name, x.params)) for name, x in addons.items()}
    return policy.replace(params=params, genome=genome), addons


def gradients(
    plan: Plan, policy: Policy, addons: States, minibatch: Batch, key: Array, generation: Array
) -> tuple[ParamGroups, Metrics]:
    """The gradient of `loss` and its metrics, over all devices' shares of a minibatch."""

    def loss_of(groups: ParamGroups) -> tuple[Array, Metrics]:
        return loss(plan, *with_groups(policy, addons, groups), minibatch, key, generation)

    return pooled_mean(jax.grad(loss_of, has_aux=True)(trainable(plan, policy, addons)), plan.axis)


def learn(
    plan: Plan,
    policy: Policy,
    addons: States,
    learner: Learner,
    batch: Batch,
    key: Array,
    generation: Array,
) -> tuple[Policy, States, Learner, Metrics]:
    targets = batch.target if batch.trusted is None else jnp.where(batch.trusted, batch.target, 0)
    value_range = policy.value_range.cover(targets, plan.axis)
    policy = policy.replace(agent=policy.agent.replace(value_range=value_range))

    def update(carry: tuple[ParamGroups, Learner, ScheduleState], drawn: Any) -> Any:
        (groups, learner, schedule), (index, places, advantages) = carry, drawn
        minibatch = plan.minibatches.take(places, batch).replace(scaled_advantage=advantages)
        current, loss_key = with_groups(policy, addons, groups), jax.random.fold_in(key, index)
        grads, metrics = gradients(plan, *current, minibatch, loss_key, generation)
        metrics |= gradient_norms(
            grads, flat=not plan.config.muon and plan.config.optimizer is None
        )
        groups, states = _descend(plan, groups, grads, learner, schedule.learning_rate_scale)
        groups = policy.agent.constrain(groups)
        updated, _ = with_groups(policy, addons, groups)
        average = plan.critic_average.update(learner.average_critic, updated, learner.updates)
        learner = learner.replace(
            optimizer_states=states, average_critic=average, updates=learner.updates + 1
        )
        return (
            groups,
            learner,
            plan.schedule.after_update(schedule, index, metrics["kl"]),
        ), metrics

    indices = plan.minibatches.indices(key)
    schedule = plan.schedule.start_generation(
        learner.learning_rate_scale, plan.progress(generation)
    )
    start = trainable(plan, policy, addons), learner, schedule
    drawn = jnp.arange(len(indices)), indices, _advantages(plan, policy, batch, indices)
    (groups, learner, schedule), metrics = jax.lax.scan(update, start, drawn)

    policy, addons = with_groups(policy, addons, groups)
    policy = policy.replace(genome=plan.population.constrain(policy.genome))
    scale = schedule.learning_rate_scale
    metrics = jax.tree.map(jnp.mean, metrics) | {"learning_rate": scale * plan.config.learning_rate}
    return policy, addons, learner.replace(learning_rate_scale=scale), metrics


def _advantages(plan: Plan, policy: Policy, batch: Batch, indices: Array) -> Array:
    """All minibatches' at once, so that devices meet only once in each gradient step."""

    def take(advantages: Array) -> Array:
        return jax.vmap(plan.minibatches.take, (0, None))(indices, advantages)

    def scale(advantages: Array) -> Array:
        return scaled_advantages(plan, policy, advantages)

    if batch.advantage.size * plan.devices < _FEWEST_ROWS * plan.minibatches.per_epoch:
        return take(scale(batch.advantage))
    return jax.vmap(scale)(take(batch.advantage))


def _descend(
    plan: Plan, groups: ParamGroups, grads: ParamGroups, learner: Learner, scale: Array
) -> tuple[ParamGroups, ParamGroups]:
    """The next weights, and their optimisers' states."""
    groups, states = dict(groups), dict(learner.optimizer_states)
    for name, weights in groups.items():
        update = optimizer(plan.config, name).update
        change, states[name] = update(grads[name], states[name], weights)
        groups[name] = optax.apply_updates(weights, optax.tree.scale(scale, change))
    return groups, states
