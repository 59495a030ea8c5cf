"""RAD with a variational autoencoder: two views of each picture, and their reconstructions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.protocol import AddOnState, Context, Learning
from epo_jax.agents.protocol import AgentOutput
from epo_jax.data.batch import Batch
from epo_jax.envs import Task
from epo_jax.networks.decoders import Decoder
from epo_jax.networks.layers import new_params
from epo_jax.ops.divergences import gaussian_kl
from epo_jax.settings import ConfigError, Natural, NonNegative


class VAE(Learning):
    """The actor's encoder must also let a decoder redraw each of two views of a picture."""

    views = 2

    learning_rate: NonNegative = 1e-3
    """The step size of its own optimiser."""
    weight: NonNegative = 1.0
    """The weight of each view's mean squared error."""
    prior_weight: NonNegative = 1e-4
    """β, the weight of each view's KL to a standard normal."""
    agreement_weight: NonNegative = 0.1
    """The weight of the KL from the first view's latents to the second's."""
    agreeing: Natural = 24
    """How many of the latents that KL covers."""

    def check(self, env: Task, has_genes: bool) -> None:
        if not env.observations.pictures.parts:
            raise ConfigError("vae needs observations with a picture. Use vae=None.")

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        return 128 * 16 * features, 8 * features

    def init(self, key: Array, context: Context) -> AddOnState:
        encoder: Any = context.policy.agent.encoder
        row = jnp.zeros((1, context.observation_size), jnp.float32)
        mean = jnp.zeros_like(jax.eval_shape(encoder.init_with_output, key, row)[0])
        return AddOnState(new_params(key, {"": (self.network(context), mean)})[""])

    def loss(
        self, state: AddOnState, batch: Batch, outputs: AgentOutput, key: Array, context: Context
    ) -> Array:
        decoder, space = self.network(context), context.policy.env.observations
        observations, mean = (jnp.stack(x) for x in zip(*batch.views, strict=True))
        decoded: Any = decoder.apply({"params": state.params}, mean, key)
        errors = jnp.square(decoded.pixels - decoder.target(space, observations)).mean(axis=-1)
        each = self.weight * errors + self.prior_weight * gaussian_kl(mean, decoded.log_variance)
        mean, log_variance = mean[..., : self.agreeing], decoded.log_variance[..., : self.agreeing]
        disagreement = gaussian_kl(mean[0], log_variance[0], mean[1], log_variance[1])
        return (each.sum(axis=0) + self.agreement_weight * disagreement).mean()

    def network(self, context: Context) -> Decoder:
        return Decoder(context.policy.agent.needs("actor").pictures, variational=True)
