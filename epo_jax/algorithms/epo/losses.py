"""The loss of one minibatch."""

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.protocol import AddOnState
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import Metrics
from epo_jax.algorithms.epo.master import by_column, column_weights
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.targets import Batch
from epo_jax.ops.genetics import spread_loss
from epo_jax.ops.linalg import unit
from epo_jax.ops.policy_losses import POLICY_LOSSES, dual_clip, normalize_advantages


def scaled_advantages(plan: Plan, policy: Policy, advantages: Array) -> Array:
    """Advantages as the policy loss takes them, normalised among themselves."""
    # In hundredths of the value range, so that no constant depends on the reward's scale.
    advantages = advantages / policy.value_range.width * 100
    normalize = plan.config.normalize_advantages and advantages.size * plan.devices > 1
    return normalize_advantages(advantages, plan.axis) if normalize else advantages


def loss(
    plan: Plan,
    policy: Policy,
    addons: dict[str, AddOnState],
    minibatch: Batch,
    advantages: Array,
    key: Array,
) -> tuple[Array, Metrics]:
    """The sum of the actor's, the critic's and any other losses, and each as a metric."""
    config, steps = plan.config, minibatch.steps
    extras = {}
    if config.gene_learning and policy.genes is not None:
        spread = spread_loss(policy.genes, config.evolution.islands if config.evolution else 1)
        extras["spread_loss"] = config.gene_learning.spread_weight * spread
        policy = policy.replace(genes=unit(policy.genes) if config.unit_genes else policy.genes)

    observations = steps.observation
    for addon in config.addons.values():
        observations = addon.change(policy, observations, key)
    passes = by_column(config, policy).given(steps.latent).run(observations, minibatch.recalls())

    distribution = passes["actor"].output
    log_ratio, entropy = (
        distribution.log_prob(steps.action) - steps.log_prob,
        distribution.entropy(),
    )
    # A lent step, or a glitch, can lie so far in the tail that its ratio would overflow.
    log_ratio = jnp.minimum(log_ratio, 20.0)
    surrogate = POLICY_LOSSES[config.policy_loss](
        log_ratio, advantages, config.clip, config.clip_high
    )
    if config.dual_clip is not None:
        surrogate = dual_clip(surrogate, advantages, config.dual_clip)
    if minibatch.weight is not None:
        surrogate *= minibatch.weight

    outputs, span = passes["critic"].output, policy.value_range
    if config.value_clip is None:
        errors = span.loss(outputs, minibatch.target)
    else:
        reach, classic = config.value_clip_range, config.value_clip == "classic"
        errors = span.clipped_loss(outputs, minibatch.target, minibatch.value, reach, classic)

    # Add-ons and the metrics see each gene's own steps, and none that were lent.
    own, notes, hidden, log_ratio, own_entropy = jax.tree.map(
        lambda x: jax.lax.slice_in_dim(x, 0, config.pool_size, axis=steps.reward.ndim - 1),
        (steps, minibatch.notes or {}, passes["actor"].hidden, log_ratio, entropy),
    )
    for name, addon in config.addons.items():
        extras |= addon.losses(addons[name], policy, own, notes.get(name), hidden, plan.axis)

    weight, entropy_weight = column_weights(config)
    terms = {"policy_loss": (weight * surrogate).mean(), "value_loss": (weight * errors).mean()}
    total = sum((terms | extras).values()) - (entropy_weight * entropy).mean()
    kl = (jnp.expm1(log_ratio) - log_ratio).mean()
    return total, terms | extras | {"entropy": own_entropy.mean(), "kl": kl}
