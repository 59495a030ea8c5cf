"""Pairs of observations, and the two losses on them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from epo_jax.agents.protocol import ParamGroups
from epo_jax.agents.trajectory import Trajectory
from epo_jax.algorithms.pretrain.config import PretrainConfig
from epo_jax.algorithms.trainer import Metrics
from epo_jax.networks.decoders import action_error, guess_entropy
from epo_jax.networks.layers import MLP
from epo_jax.ops.divergences import gaussian_kl
from epo_jax.ops.sequences import ahead, unbroken


class Pairs(NamedTuple):
    before: Array  # o(t)
    actions: Array  # those in between, along an axis after the batch's
    after: Array  # o(t + gap)
    counted: Array  # where both are of one episode

    @classmethod
    def of(cls, steps: Trajectory, gap: int) -> "Pairs":
        actions = jnp.stack([ahead(steps.action, i) for i in range(gap + 1)], axis=3)[:, :, :, :gap]
        if gap == 0:
            return cls(steps.observation, actions, steps.observation, steps.lost == 0)
        after, lost = (ahead(x, gap - 1) for x in (steps.next_observation, steps.lost))
        return cls(steps.observation, actions, after, unbroken(steps.ended, gap) & (lost == 0))


def inverse_model(agent: Any, gap: int) -> MLP:
    return MLP((128, gap * agent.actions.size))


def vae_loss(
    params: ParamGroups, config: PretrainConfig, agent: Any, pairs: Pairs, key: Array
) -> tuple[Array, Metrics]:
    mean, actions = agent.encode(params, pairs.before), agent.actions.encode(pairs.actions)
    decoded = agent.decoder.apply({"params": params["decoder"]}, mean, key, actions)
    pixels = jnp.clip(agent.decoder.target(agent.observations, pairs.after), 0, 1)
    errors = optax.sigmoid_binary_cross_entropy(decoded.pixels, pixels).sum(axis=-1)
    error, kl = (_mean(x, pairs) for x in (errors, gaussian_kl(mean, decoded.log_variance)))
    return error + config.prior_weight * kl, {"decoder_loss": error, "prior_loss": kl}


def inverse_loss(
    params: ParamGroups, config: PretrainConfig, agent: Any, pairs: Pairs, key: Array
) -> tuple[Array, Metrics]:
    gap = config.gap or 1
    both = jnp.concatenate([agent.encode(params, x) for x in (pairs.before, pairs.after)], axis=-1)
    guess: Any = inverse_model(agent, gap).apply({"params": params["inverse"]}, both)
    guess = guess.reshape(*pairs.counted.shape, gap, agent.actions.size)
    error = _mean(action_error(agent.actions, guess, pairs.actions).mean(axis=-1), pairs)
    entropy = _mean(guess_entropy(agent.actions, guess).mean(axis=-1), pairs)
    return error - config.entropy_weight * entropy, {"inverse_loss": error, "entropy": entropy}


LOSSES = {"vae": vae_loss, "inverse": inverse_loss}


def _mean(each: Array, pairs: Pairs) -> Array:
    return each.sum(where=pairs.counted) / jnp.maximum(pairs.counted.sum(), 1)
