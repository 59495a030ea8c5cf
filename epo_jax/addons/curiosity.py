"""A reward for what a model cannot yet predict.

ICM is from arXiv 1705.05363, disagreement from arXiv 1906.04161, and RND from arXiv 1810.12894.
"""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.protocol import AddOnOutput, AddOnState, Learning
from epo_jax.agents.policy import Policy
from epo_jax.data.rollout import RolloutState, Trajectory
from epo_jax.envs.spaces import Actions, Continuous, MultiDiscrete
from epo_jax.networks.encoders import Encoder
from epo_jax.networks.layers import MLP, new_params
from epo_jax.ops.linalg import log_softmax
from epo_jax.ops.statistics import RunningMoments
from epo_jax.settings import Count, Fraction, Members, NonNegative

_GAIN = math.sqrt(6)  # keeps a deep random network's outputs as varied as its inputs


class Features(nn.Module):
    """Observations to the space in which predictions are made."""

    width: int
    encoder: Encoder | None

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

    method: Literal["icm", "micm", "disagreement", "rnd"] = "rnd"
    """A forward model's error, a random one's of several, their variance, or a distillation's."""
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

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        models = self.models if self.method in ("micm", "disagreement") else 1
        return self.width * (features + self.width * (3 + 2 * models)), self.width * (2 + models)

    def start(self, key: Array, policy: Policy, slots: RolloutState) -> tuple[AddOnState, Any]:
        network, x = self.network(policy), policy.normalize(slots.observation[0, 0])
        if self.method == "rnd":
            params = new_params(key, {"learnt": (network, x), "frozen": (network, x)})
        else:
            action = jnp.zeros(policy.env.actions.size, jnp.float32)
            params = new_params(key, {"learnt": (network, x, action, x)})
        sums = jnp.zeros(slots.time.shape, jnp.float32)
        kept = {"frozen": params.get("frozen"), "moments": RunningMoments.guess(sums[..., None])}
        return AddOnState(params["learnt"], kept), sums

    def read(
        self,
        own: AddOnState,
        carried: Any,
        policy: Policy,
        window: Trajectory,
        key: Array,
        axis: str | None,
    ) -> AddOnOutput:
        surprise = self.surprise(own, policy, window, key)
        carried, sums = jax.lax.scan(lambda s, x: (self.discount * s + x,) * 2, carried, surprise)
        moments = own.kept["moments"].update(sums[..., None], axis)
        bonus = self.weight * surprise * jax.lax.rsqrt(moments.variance[0] + 1e-12)
        return AddOnOutput(own._replace(kept=own.kept | {"moments": moments}), carried, bonus)

    def losses(
        self,
        own: AddOnState,
        policy: Policy,
        steps: Trajectory,
        notes: Any,
        hidden: Array,
        axis: str | None,
    ) -> dict[str, Array]:
        guesses, truth, guessed_action = self._predict(own, policy, steps)
        loss = jnp.square(guesses - truth).mean()
        if guessed_action is not None:
            inverse = _action_error(policy.env.actions, guessed_action, steps.action).mean()
            loss = self.forward_share * loss + (1 - self.forward_share) * inverse
        return {"curiosity_loss": loss}

    def network(self, policy: Policy) -> Features | Dynamics:
        encoder = next(map(policy.encoder, policy.encoders), None)
        features = Features(self.width, encoder)
        if self.method == "rnd":
            return features
        return Dynamics(features, 1 if self.method == "icm" else self.models)

    def surprise(self, own: AddOnState, policy: Policy, steps: Trajectory, key: Array) -> Array:
        """The bonus at each step, before any scaling."""
        guesses, truth, _ = self._predict(own, policy, steps)
        if self.method == "disagreement":
            return guesses.var(axis=0).mean(axis=-1)
        member = jax.random.randint(key, (), 0, len(guesses)) if len(guesses) > 1 else 0
        return jnp.square(guesses[member] - truth).mean(axis=-1)

    def _predict(self, own: AddOnState, policy: Policy, steps: Trajectory) -> Any:
        """Guesses of some features, [models, ...], the true ones, and perhaps a guessed action."""
        network, after = self.network(policy), policy.normalize(steps.next_observation)
        if self.method == "rnd":
            found: Any = [
                network.apply({"params": p}, after) for p in (own.params, own.kept["frozen"])
            ]
            return found[0][None], found[1], None
        before, action = (
            policy.normalize(steps.observation),
            policy.env.actions.encode(steps.action),
        )
        return network.apply({"params": own.params}, before, action, after)


def _action_error(space: Actions, guess: Array, action: Array) -> Array:
    """Squared error for a continuous action, and cross-entropy for each discrete choice."""
    if isinstance(space, Continuous):
        return jnp.square(guess - action).mean(axis=-1)
    choices = space.choices if isinstance(space, MultiDiscrete) else (space.size,)
    log_probs = list(map(log_softmax, jax.lax.split(guess, choices, axis=guess.ndim - 1)))
    return -(jnp.concatenate(log_probs, axis=-1) * space.encode(action)).sum(axis=-1)
