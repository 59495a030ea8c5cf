"""The loss of one minibatch."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons import Context
from epo_jax.addons.group import States
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import AgentOutput
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.trainer import Metrics
from epo_jax.data.batch import Batch
from epo_jax.ops.policy_losses import POLICY_LOSSES, dual_clip, normalize_advantages
from epo_jax.ops.values import ValueRange

Views = list[tuple[Batch, AgentOutput]]
"""A minibatch after each pass through the add-ons' transforms, and what the agent makes of it."""


def scaled_advantages(plan: Plan, policy: Policy, advantages: Array) -> Array:
    """Advantages as the policy loss takes them, normalised among themselves."""
    advantages = policy.value_range.in_hundredths(advantages)
    normalize = plan.config.normalize_advantages and advantages.size * plan.devices > 1
    return normalize_advantages(advantages, plan.axis) if normalize else advantages


def loss(
    plan: Plan, policy: Policy, addons: States, minibatch: Batch, key: Array, generation: Array
) -> tuple[Array, Metrics]:
    """The sum of the actor's, the critic's and any other losses, and each as a metric."""
    population = plan.population
    others = population.losses(policy.genome)
    policy = policy.replace(genome=population.constrain(policy.genome))
    context = plan.context(policy, generation)

    genome = population.by_column(policy.genome)
    views = _views(plan, policy.replace(genome=genome), minibatch, key, context)
    batch, outputs = views[0]
    log_prob, entropy, errors = _over_views(plan.config, policy.value_range, views)
    # Another gene's step, or a glitch, can lie so far in the tail that its ratio would overflow.
    log_ratio = jnp.minimum(log_prob - batch.trajectory.log_prob, 20.0)
    weights = population.column_weights(genome, plan.config.entropy_weight)
    surrogate = policy_loss(plan.config, log_ratio, batch.with_curiosity(weights.curiosity))

    each_step = {"policy_loss": surrogate, "value_loss": errors} | (outputs.losses or {})
    terms = {name: (weights.loss * x).mean() for name, x in each_step.items()}
    bonus = (weights.entropy * entropy).mean()

    # Add-ons and the metrics see each gene's own steps, and none that were relabelled.
    seen = tuple((view.trajectory.observation, x.encoded) for view, x in views)
    minibatch, outputs, log_ratio, entropy = batch.first_columns(
        (minibatch.replace(views=seen), outputs, log_ratio, entropy), population.size
    )
    loss_key = jax.random.fold_in(key, len(addons))  # past those that `transform` has used
    terms |= others | plan.addons.losses(addons, minibatch, outputs, loss_key, context)
    change, (low, high) = jnp.expm1(log_ratio), (plan.config.clip, plan.config.clip_high)
    outside = (change < -low) | (change > (low if high is None else high))
    metrics = {"entropy": entropy, "kl": change - log_ratio, "clip_fraction": outside}
    metrics = {name: x.mean(dtype=jnp.float32) for name, x in metrics.items()}
    return sum(terms.values()) - bonus, terms | metrics


def _views(plan: Plan, policy: Policy, minibatch: Batch, key: Array, context: Context) -> Views:
    views = []
    for index in range(plan.addons.views):
        own_key = jax.random.fold_in(key, len(plan.addons.members) + index) if index else key
        batch = plan.addons.transform(minibatch, own_key, context)
        weights = policy.params, policy.genome
        views.append((batch, policy.agent.unroll(*weights, batch.first_memory, batch.trajectory)))
    return views


def _over_views(config: Config, value_range: ValueRange, views: Views) -> list[Array]:
    """Each step's log of the mean probability, its mean entropy, and its mean value loss."""
    found = [
        [
            outputs.distribution.log_prob(batch.trajectory.action),
            outputs.distribution.entropy(),
            value_loss(config, value_range, outputs.critic, batch),
        ]
        for batch, outputs in views
    ]
    if len(views) == 1:
        return found[0]
    log_probs, entropies, errors = jnp.array(found).swapaxes(0, 1)
    log_prob = jax.nn.logsumexp(log_probs, axis=0) - math.log(len(views))
    return [log_prob, entropies.mean(axis=0), errors.mean(axis=0)]


def policy_loss(config: Config, log_ratio: Array, batch: Batch) -> Array:
    """For each step."""
    surrogate = POLICY_LOSSES[config.policy_loss]
    losses = surrogate(log_ratio, batch.scaled_advantage, config.clip, config.clip_high)
    if config.dual_clip is not None:
        losses = dual_clip(losses, batch.scaled_advantage, config.dual_clip)
    return losses if batch.importance is None else losses * batch.importance


def value_loss(config: Config, value_range: ValueRange, outputs: Array, batch: Batch) -> Array:
    """For each step."""
    if config.value_clip is None:
        return value_range.loss(outputs, batch.target)
    reach, classic = config.value_clip_range, config.value_clip == "classic"
    return value_range.clipped_loss(outputs, batch.target, batch.value, reach, classic)
