"""A reward for what a model cannot yet predict.

ICM is from arXiv 1705.05363, disagreement from arXiv 1906.04161, and RND from arXiv 1810.12894.
"""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.ndigo import NDIGO, WorldModel
from epo_jax.addons.protocol import AddOnOutput, AddOnState, Context, Learning
from epo_jax.agents.protocol import AgentOutput
from epo_jax.agents.trajectory import Trajectory
from epo_jax.data.batch import Batch
from epo_jax.networks.decoders import action_error
from epo_jax.networks.layers import MLP, new_params
from epo_jax.ops.statistics import RunningMoments
from epo_jax.settings import AUTO, Count, Fraction, Members, NonNegative

_GAIN = math.sqrt(6)  # keeps a deep random network's outputs as varied as its inputs


class Features(nn.Module):
    """Observations to the space in which predictions are made."""

    width: int
    encoder: nn.Module | None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return MLP((self.width,) * 2, _GAIN, name="mlp")(self.encoder(x) if self.encoder else x)


class Dynamics(nn.Module):
    """Each forward model's guess of the next features, and the inverse model's of the action."""

    features: Features
    models: int

    @nn.compact
    def __call__(self, before: Array, action: Array, after: Array) -> tuple[Array, Array, Array]:
        before, after = self.features(before), self.features(after)
        width = before.shape[-1]
        inverse = MLP((width, action.shape[-1]), name="inverse")
        # Detached, or the features would learn to be constant, and so easy to predict.
        inputs = jnp.concatenate([jax.lax.stop_gradient(before), action], axis=-1)
        guesses = [
            MLP((width,) * 2, _GAIN, name=f"forward_{i}")(inputs) for i in range(self.models)
        ]
        guessed_action = inverse(jnp.concatenate([before, after], axis=-1))
        return jnp.stack(guesses), jax.lax.stop_gradient(after), guessed_action


class Curiosity(Learning):
    """A bonus for surprise, divided by the running deviation of its discounted sum."""

    learning_rate: NonNegative = AUTO
    """The step size of its own optimiser."""
    method: Literal["icm", "micm", "disagreement", "rnd", "ndigo"] = "rnd"
    """A forward model's error, one of several's, their variance, a distillation's, or a gain."""
    weight: NonNegative = 0.3
    """The weight of the bonus beside the environment's reward."""
    width: Count = 64
    """Features in each layer of its models."""
    models: Members = 5
    """Forward models, for "micm" and "disagreement"."""
    forward_share: Fraction = 0.2
    """The forward models' share of the loss. The inverse model has the rest."""
    discount: Fraction = 0.99
    """The discount in the sum whose deviation divides the bonus."""
    belief_size: Count = 128
    """For "ndigo": features in the GRU's belief."""
    horizon: Members = 10
    """For "ndigo": the most steps ahead that it learns to predict."""

    @property
    def needs_sequences(self) -> bool:  # type: ignore[override]
        return self.method == "ndigo"

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        if self.method == "ndigo":
            heads = self.horizon * (self.belief_size + features)
            return self.width * (features + heads) + 6 * self.belief_size**2, heads
        models = self.models if self.method in ("micm", "disagreement") else 1
        return self.width * (features + self.width * (3 + 2 * models)), self.width * (2 + models)

    def init(self, key: Array, context: Context) -> AddOnState:
        sums = jnp.zeros(context.shape, jnp.float32)  # of discounted surprise
        moments = RunningMoments.guess(sums[..., None])
        if self.method == "ndigo":
            params, belief = self._ndigo(context).init(key)
            return AddOnState(params, {"moments": moments}, (sums, belief))
        network, x = self.network(context), jnp.zeros(context.observation_size, jnp.float32)
        if self.method == "rnd":
            params = new_params(key, {"learnt": (network, x), "frozen": (network, x)})
        else:
            action = jnp.zeros(context.action_size, jnp.float32)
            params = new_params(key, {"learnt": (network, x, action, x)})
        shared = {"frozen": params.get("frozen"), "moments": moments}
        return AddOnState(params["learnt"], shared, sums)

    def on_rollout(
        self, state: AddOnState, trajectory: Trajectory, key: Array, context: Context
    ) -> AddOnOutput:
        if self.method != "ndigo":
            return self._scaled(state, self.surprise(state, trajectory, key, context), context)
        sums, belief = state.per_env
        gain, beliefs, belief = self._ndigo(context).gain(state.params, belief, trajectory)
        state, bonus, _ = self._scaled(state.replace(per_env=sums), gain, context)
        return AddOnOutput(state.replace(per_env=(state.per_env, belief)), bonus, beliefs)

    def loss(
        self, state: AddOnState, batch: Batch, outputs: AgentOutput, key: Array, context: Context
    ) -> Array:
        steps = batch.trajectory
        if self.method == "ndigo":
            return self._ndigo(context).loss(state.params, batch.aux, steps)
        guesses, truth, guessed_action = self._predict(state, steps, context)
        forward = jnp.square(guesses - truth).mean()
        if guessed_action is None:
            return forward
        inverse = action_error(context.policy.env.actions, guessed_action, steps.action).mean()
        return self.forward_share * forward + (1 - self.forward_share) * inverse

    def network(self, context: Context) -> Features | Dynamics:
        features = Features(self.width, context.policy.agent.encoder)
        if self.method == "rnd":
            return features
        return Dynamics(features, 1 if self.method == "icm" else self.models)

    def surprise(self, state: AddOnState, steps: Trajectory, key: Array, context: Context) -> Array:
        """The bonus at each step, before any scaling."""
        guesses, truth, _ = self._predict(state, steps, context)
        if self.method == "disagreement":
            return guesses.var(axis=0).mean(axis=-1)
        member = jax.random.randint(key, (), 0, len(guesses)) if len(guesses) > 1 else 0
        return jnp.square(guesses[member] - truth).mean(axis=-1)

    def _scaled(self, state: AddOnState, surprise: Array, context: Context) -> AddOnOutput:
        def add(total: Array, surprise: Array) -> tuple[Array, Array]:
            total = self.discount * total + surprise
            return total, total

        last, sums = jax.lax.scan(add, state.per_env, surprise)
        moments = state.shared["moments"].update(sums[..., None], context.axis)
        bonus = self.weight * surprise * jax.lax.rsqrt(moments.variance[0] + 1e-12)
        state = state.replace(shared=state.shared | {"moments": moments}, per_env=last)
        return AddOnOutput(state, bonus)

    def _ndigo(self, context: Context) -> NDIGO:
        features = Features(self.width, context.policy.agent.encoder)
        outputs = min(context.observation_size, self.width)
        model = WorldModel(features, self.belief_size, self.width, outputs)
        return NDIGO(model, self.horizon, context)

    def _predict(self, state: AddOnState, steps: Trajectory, context: Context) -> Any:
        """Guesses of some features, [models, ...], the true ones, and perhaps a guessed action."""
        network, before, after = self.network(context), steps.observation, steps.next_observation
        if context.policy.agent.encoder is None:  # an encoder reads them raw
            before, after = context.normalize(before), context.normalize(after)
        if self.method == "rnd":
            guess: Any = network.apply({"params": state.params}, after)
            return guess[None], network.apply({"params": state.shared["frozen"]}, after), None
        return network.apply({"params": state.params}, before, context.encode(steps.action), after)
