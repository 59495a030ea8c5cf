"""The losses of discrete SAC (arXiv 1910.07207) and of SAC-AE (arXiv 1910.01741)."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from epo_jax.agents.protocol import ParamGroups
from epo_jax.agents.soft import SoftActorCritic
from epo_jax.algorithms.sac.config import SACConfig
from epo_jax.algorithms.trainer import Metrics
from epo_jax.data.replay import Steps
from epo_jax.ops.distributions import Categorical
from epo_jax.ops.divergences import gaussian_kl
from epo_jax.ops.linalg import row_sum


def soft_value(policy: Categorical, q: Array, alpha: Array) -> Array:
    """Σ π·(min Q − α·ln π), from both networks' Q, [..., 2, actions]."""
    return (
        row_sum(policy.probs * jnp.minimum(q[..., 0, :], q[..., 1, :])) + alpha * policy.entropy()
    )


def targets(
    config: SACConfig,
    agent: SoftActorCritic,
    params: ParamGroups,
    slow: ParamGroups,
    alpha: Array,
    steps: Steps,
) -> Array:
    policy = agent.outputs(params, steps.next_observation, "actor")["actor"].output
    q = agent.outputs(slow, steps.next_observation, "critic")["critic"].output
    following = jnp.where(steps.terminated, 0.0, soft_value(policy, q, alpha))
    return steps.reward + config.gamma * following


def loss(
    params: ParamGroups,
    config: SACConfig,
    agent: SoftActorCritic,
    alpha: Array,
    steps: Steps,
    target: Array,
    key: Array,
) -> tuple[Array, Metrics]:
    """The sum of all networks' losses, and the metrics. One pass of the critics serves both."""
    outputs = agent.outputs(params, steps.observation, "actor", "critic")
    policy, q = outputs["actor"].output, outputs["critic"].output
    taken = row_sum(q * agent.actions.encode(steps.action)[..., None, :])
    each_step = {
        "value_loss": row_sum(jnp.square(taken - target[..., None])),
        "policy_loss": -soft_value(policy, stop_gradient(q), alpha),
    }
    if agent.decoder:
        latents = outputs["critic"].encoded
        each_step["decoder_loss"] = _reconstruction(config, agent, params, latents, steps, key)
    terms = {name: (steps.sound * x).mean() for name, x in each_step.items()}
    legal = row_sum(jnp.where(policy.log_probs > -1e29, 1.0, 0.0))
    entropies = {
        "entropy": policy.entropy().mean(),
        "entropy_target": config.entropy_target * jnp.log(legal).mean(),
    }
    return jnp.asarray(sum(terms.values())), terms | entropies


def _reconstruction(
    config: SACConfig, agent: Any, params: ParamGroups, latents: Array, steps: Steps, key: Array
) -> Array:
    decoded = agent.decoder.apply({"params": params["decoder"]}, latents, key)
    pixels = agent.decoder.target(agent.observations, steps.observation)
    if agent.decoder.variational:
        penalty = gaussian_kl(latents, decoded.log_variance)
    else:
        penalty = jnp.square(latents).sum(axis=-1) / 2
    return jnp.square(decoded.pixels - pixels).mean(axis=-1) + config.latent_weight * penalty
