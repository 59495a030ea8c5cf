"""NDIGO (Azar et al., arXiv 1902.07685): a reward for what an observation teaches about the next.

Noise teaches nothing about later noise, so it earns nothing.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.protocol import Context
from epo_jax.agents.trajectory import Trajectory
from epo_jax.networks import Network
from epo_jax.networks.layers import MLP, new_params
from epo_jax.networks.recurrent import RecurrentInput, RecurrentLayer
from epo_jax.ops.randomness import noise
from epo_jax.ops.sequences import ahead, unbroken


class Sequence(NamedTuple):
    """Each array starts with the axes [time, environments, genes]."""

    observation: Array  # as `features` reads it
    previous_action: Array
    first: Array
    action: Array


class WorldModel(nn.Module):
    """A belief b(t). Head k predicts o(t + k) from it and the next k actions."""

    features: nn.Module
    belief_size: int
    width: int
    outputs: int

    @nn.compact
    def __call__(self, belief: Array, steps: Sequence, heads: int) -> tuple[Array, list[Array]]:
        """The beliefs, and the guesses of the first `heads`."""
        layer = RecurrentLayer(Network(width=self.belief_size, memory="gru"), name="belief")
        recurrent = RecurrentInput(belief, steps.previous_action, steps.first)
        beliefs, _ = layer(self.features(steps.observation), recurrent)
        guesses = []
        for k in range(1, heads + 1):
            inputs = jnp.concatenate([beliefs, *(ahead(steps.action, i) for i in range(k))], -1)
            guesses.append(MLP((self.width, self.outputs), name=f"head_{k}")(inputs))
        return beliefs, guesses


class Belief(NamedTuple):
    """What a rollout starts from."""

    state: Array
    action: Array  # the previous one, encoded


class NDIGO(NamedTuple):
    model: WorldModel
    horizon: int
    context: Context

    def init(self, key: Array) -> tuple[Any, Belief]:
        def zeros(*size: int) -> Array:
            return jnp.zeros((1, *self.context.shape, *size), jnp.float32)

        x, action = zeros(self.context.observation_size), zeros(self.context.action_size)
        belief = Belief(zeros(self.model.belief_size)[0], action[0])
        steps = Sequence(x, action, zeros() > 0, action)
        return new_params(key, {"": (self.model, belief.state, steps, self.horizon)})[""], belief

    def gain(self, params: Any, belief: Belief, steps: Trajectory) -> tuple[Array, Belief, Belief]:
        """At each step t, the expected error on o(t + 1) from b(t − 1), less that from b(t).

        Under b(t) that is the squared distance between the two guesses. One outcome's errors would
        add noise of either sign, which is largest in new places and would keep the agent from them.
        Also returns the belief before each step, for `loss`, and the one after the last.
        """
        states, (informed, earlier) = self._predict(params, belief, steps, heads=2)
        gain = jnp.square(informed[1:] - earlier[:-1]).mean(axis=-1)
        gain = jnp.where(steps.ended[:-1], 0.0, gain)
        gain = jnp.concatenate([jnp.zeros_like(steps.reward[:1]), gain])
        after = Belief(states, self.context.encode(steps.action))
        return gain, jax.tree.map(_delayed, belief, after), jax.tree.map(lambda x: x[-1], after)

    def loss(self, params: Any, beliefs: Belief, steps: Trajectory) -> Array:
        first = jax.tree.map(lambda x: x[0], beliefs)
        _, guesses = self._predict(params, first, steps, self.horizon)
        outcomes, errors = self._outcome(steps.next_observation), []
        for k, guess in enumerate(guesses, 1):
            error = jnp.square(guess - ahead(outcomes, k - 1)).mean(axis=-1)
            errors.append(unbroken(steps.ended, k) * error)
        return jnp.stack(errors).mean()

    def _predict(self, params: Any, belief: Belief, steps: Trajectory, heads: int) -> Any:
        context, first, seen = self.context, steps.time == 0, steps.observation
        if context.policy.agent.encoder is None:  # an encoder reads them raw
            seen = context.normalize(seen)
        actions = context.encode(steps.action)
        previous = jnp.where(first[..., None], 0.0, _delayed(belief.action, actions))
        sequence = Sequence(seen, previous, first, actions)
        return self.model.apply({"params": params}, belief.state, sequence, heads)

    def _outcome(self, observation: Array) -> Array:
        """A head cannot fit more directions than it is wide, so more are projected at random."""
        x, outputs = self.context.normalize(observation), self.model.outputs
        if x.shape[-1] == outputs:
            return x
        projection = noise(jax.random.normal, jax.random.key(0), (x.shape[-1], outputs))
        return x @ projection / x.shape[-1] ** 0.5


def _delayed(first: Array, rest: Array) -> Array:
    return jnp.concatenate([first[None], rest[:-1]])
