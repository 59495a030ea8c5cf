"""How much each step leads to states that the run has seldom seen.

Surprise is the error of a network that imitates a frozen random one (RND, arXiv 1810.12894). It has
a critic of its own, so the agent's values stay those of the environment's reward.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from epo_jax.agents.protocol import Agent
from epo_jax.agents.trajectory import Trajectory
from epo_jax.naming import stored
from epo_jax.networks.layers import MLP, new_params
from epo_jax.ops.advantages import gae
from epo_jax.ops.collectives import pooled_mean
from epo_jax.ops.policy_losses import normalize_advantages
from epo_jax.ops.randomness import partitions
from epo_jax.ops.statistics import moments

WIDTH = 64
_FEATURES = MLP((WIDTH, WIDTH // 2), math.sqrt(6))
_CRITIC = MLP((WIDTH, WIDTH, 1), math.sqrt(3))
_OPTIMIZER = optax.flatten(optax.adam(3e-3))
_MINIBATCHES = 8
_REACH = 100.0  # deviations: under the agent's own clip, all far states would look alike
_GAMMA, _LAMBDA = 0.99, 0.95
_VALUE_UNIT = 10.0  # about the size of a discounted sum of surprises


class Surprise(NamedTuple):
    """Each is [time, environments, genes], with mean 0 and deviation 1."""

    surprise: Array
    advantage: Array


class Novelty(struct.PyTreeNode):
    frozen: Any = stored("frozen")
    params: Any = stored("params")
    optimizer_state: Any = stored("optimizer", foreign=True)

    @classmethod
    def start(cls, key: Array, features: int) -> "Novelty":
        x = jnp.zeros(features, jnp.float32)
        networks = {"frozen": _FEATURES, "imitator": _FEATURES, "critic": _CRITIC}
        params = new_params(key, {name: (network, x) for name, network in networks.items()})
        frozen = params.pop("frozen")
        return cls(frozen, params, _OPTIMIZER.init(params))

    def update(
        self, agent: Agent, steps: Trajectory, key: Array, axis: str | None
    ) -> tuple["Novelty", Surprise]:
        """Rate the steps, and then learn from them for one epoch."""
        seen = agent.normalize(steps.observation, _REACH)
        truth = _apply(_FEATURES, self.frozen, seen)
        surprise = _standardized(jnp.sqrt(_errors(self.params, seen, truth)), axis)
        values = _values(self.params, seen)
        last = _values(self.params, agent.normalize(steps.next_observation[-1:], _REACH))
        # Surprise has mean 0, so an ending that is worth 0 is neither sought nor feared.
        next_values, ended = jnp.concatenate([values[1:], last]), steps.ended
        advantage = gae(surprise, values, next_values, ended, ended, _GAMMA, _LAMBDA)

        def loss(params: Any, observation: Array, truth: Array, target: Array) -> Array:
            seen = agent.normalize(observation, _REACH)
            misses = (_values(params, seen) - target) / _VALUE_UNIT
            return _errors(params, seen, truth).mean() + jnp.square(misses).mean()

        def descend(novelty: Novelty, places: Array) -> tuple[Novelty, None]:
            minibatch = [x.reshape(values.size, *x.shape[3:])[places] for x in batch]
            gradients = pooled_mean(jax.grad(loss)(novelty.params, *minibatch), axis)
            change, state = _OPTIMIZER.update(gradients, novelty.optimizer_state)
            params = optax.apply_updates(novelty.params, change)
            return novelty.replace(params=params, optimizer_state=state), None

        batch = steps.observation, truth, values + advantage
        minibatches = partitions(key, values.size, min(_MINIBATCHES, values.size), times=1)[0]
        learnt, _ = jax.lax.scan(descend, self, minibatches)
        return learnt, Surprise(surprise, normalize_advantages(advantage, axis))


def _apply(network: MLP, params: Any, seen: Array) -> Any:
    return network.apply({"params": params}, seen)


def _errors(params: Any, seen: Array, truth: Array) -> Array:
    return jnp.square(_apply(_FEATURES, params["imitator"], seen) - truth).mean(axis=-1)


def _values(params: Any, seen: Array) -> Array:
    return _VALUE_UNIT * _apply(_CRITIC, params["critic"], seen)[..., 0]


def _standardized(x: Array, axis: str | None) -> Array:
    """Errors shrink without end, so only their differences count. Rounding does not."""
    mean, variance = moments(x.ravel(), axis)
    return (x - mean) / (jnp.sqrt(variance) + 1e-3 * mean + 1e-30)
