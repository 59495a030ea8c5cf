"""The loss of one minibatch."""

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.group import States
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.trainer import Metrics
from epo_jax.data.batch import Batch
from epo_jax.ops.policy_losses import POLICY_LOSSES, dual_clip, normalize_advantages
from epo_jax.ops.values import ValueRange


def scaled_advantages(plan: Plan, policy: Policy, advantages: Array) -> Array:
    """Advantages as the policy loss takes them, normalised among themselves."""
    # In hundredths of the value range, so that no constant depends on the reward's scale.
    advantages = advantages / policy.value_range.width * 100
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

    batch = plan.addons.transform(minibatch, key, context)
    genome, steps = population.by_column(policy.genome), batch.trajectory
    outputs = policy.agent.unroll(policy.params, genome, batch.first_memory, steps)
    # Another gene's step, or a glitch, can lie so far in the tail that its ratio would overflow.
    log_ratio = jnp.minimum(outputs.distribution.log_prob(steps.action) - steps.log_prob, 20.0)
    entropy = outputs.distribution.entropy()
    weights = population.column_weights(genome, plan.config.entropy_weight)
    surrogate = policy_loss(plan.config, log_ratio, batch.with_curiosity(weights.curiosity))
    errors = value_loss(plan.config, policy.value_range, outputs.critic, batch)

    terms = {
        "policy_loss": (weights.loss * surrogate).mean(),
        "value_loss": (weights.loss * errors).mean(),
    }
    bonus = (weights.entropy * entropy).mean()

    # Add-ons and the metrics see each gene's own steps, and none that were relabelled.
    minibatch, outputs, log_ratio, entropy = batch.first_columns(
        (minibatch, outputs, log_ratio, entropy), population.size
    )
    loss_key = jax.random.fold_in(key, len(addons))  # past those that `transform` has used
    terms |= others | plan.addons.losses(addons, minibatch, outputs, loss_key, context)
    kl = (jnp.expm1(log_ratio) - log_ratio).mean()
    return sum(terms.values()) - bonus, terms | {"entropy": entropy.mean(), "kl": kl}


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
