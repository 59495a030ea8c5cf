"""Self-predictive representations (Schwarzer et al., arXiv 2007.05929) for the actor."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from epo_jax.addons.discriminator import ActionEmbedding
from epo_jax.addons.protocol import AddOnState, Learning
from epo_jax.agents.policy import Policy
from epo_jax.data.rollout import RolloutState, Trajectory
from epo_jax.envs.spaces import Continuous
from epo_jax.networks.layers import MLP, Dense, new_params
from epo_jax.ops.collectives import pooled_mean
from epo_jax.ops.linalg import matmul, unit
from epo_jax.settings import Count, Fraction, NonNegative


class Predictor(nn.Module):
    """From the actor's hidden state and an action, to a projection of the next hidden state."""

    action_size: int
    discrete: bool

    @nn.compact
    def __call__(self, hidden: Array, actions: Array) -> Array:
        width = hidden.shape[-1]
        actions = ActionEmbedding(self.action_size, self.discrete, name="action")(actions)
        change = MLP((width, width), name="dynamics")(jnp.concatenate([hidden, actions], axis=-1))
        return Dense(width, bias=False, name="projection")(hidden + change)


class SPR(Learning):
    """The actor's hidden state must predict the next one, as an averaged actor sees it."""

    clipped = False

    weight: NonNegative = 1.0
    """The weight of its loss beside the actor's."""
    decay: Fraction = 0.99
    """The share of the averaged actor that is kept in each generation."""
    action_size: Count = 32
    """Numbers in an action's embedding."""

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        return width * (3 * width + self.action_size), self.action_size

    def start(self, key: Array, policy: Policy, slots: RolloutState) -> tuple[AddOnState, Any]:
        sizes = policy.actor.network.width, policy.env.actions.size
        inputs = self.network(policy), *(jnp.zeros(size, jnp.float32) for size in sizes)
        params = new_params(key, {"": inputs})[""]
        return AddOnState(params, followed(params, policy)), None

    def losses(
        self,
        own: AddOnState,
        policy: Policy,
        steps: Trajectory,
        notes: Any,
        hidden: Array,
        axis: str | None,
    ) -> dict[str, Array]:
        actions = policy.env.actions.encode(steps.action)
        predicted: Any = self.network(policy).apply({"params": own.params}, hidden, actions)
        target = jax.lax.stop_gradient(_target(own.kept, policy, steps))
        errors = 2 - (unit(predicted) * unit(target)).sum(axis=-1)
        going = ~steps.terminated
        share = jnp.maximum(pooled_mean(going.mean(dtype=jnp.float32), axis), 1e-9)
        return {"spr_loss": self.weight * jnp.where(going, errors, 0.0).mean() / share}

    def finish(self, own: AddOnState, policy: Policy) -> AddOnState:
        current = followed(own.params, policy)
        return own._replace(kept=optax.incremental_update(current, own.kept, 1 - self.decay))

    def network(self, policy: Policy) -> Predictor:
        return Predictor(self.action_size, not isinstance(policy.env.actions, Continuous))


def followed(params: Any, policy: Policy) -> dict[str, Any]:
    """The weights that the target averages."""
    weights = {"torso": policy.params["actor"]["torso"], "projection": params["projection"]}
    return weights | ({"encoder": policy.params["encoder"]} if "actor" in policy.encoders else {})


def _target(average: dict[str, Any], policy: Policy, steps: Trajectory) -> Array:
    actor = policy.params["actor"] | {"torso": average["torso"]}
    averaged = policy.given(steps.latent).replace(params=average | {"actor": actor})
    recalls = {}
    if size := policy.memory_sizes.get("actor"):  # the torso lies below it, so any state will do
        recalls["actor"] = steps.recall(jnp.zeros((*steps.time.shape[1:], size), jnp.float32))
    hidden = averaged.run(steps.next_observation, recalls, only="actor")["actor"].hidden
    return matmul(hidden.reshape(-1, hidden.shape[-1]), average["projection"]["kernel"]).reshape(
        hidden.shape
    )
