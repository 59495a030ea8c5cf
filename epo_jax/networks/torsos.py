"""From observations and genes to hidden features."""

import math

import flax.linen as nn
from jax import Array

from epo_jax.networks.conditioning import Express, expression
from epo_jax.networks.config import Network
from epo_jax.networks.layers import ACTIVATIONS, Dense


class Torso(nn.Module):
    """Observations [..., genes, features] to rows of hidden features.

    Rows stay two-dimensional throughout, which is what XLA multiplies fastest.
    """

    network: Network

    @nn.compact
    def __call__(self, observations: Array, genes: Array | None) -> Array:
        if genes is not None and observations.shape[-2:-1] != genes.shape[:-1]:
            raise ValueError(
                f"Observations of shape {observations.shape} and genes of shape {genes.shape} "
                "must be [..., genes, features] and [genes, gene size]."
            )
        rows = observations.reshape(-1, observations.shape[-1])
        layers = _lime if self.network.torso == "lime" else _mlp
        return layers(self.network, rows, expression(self.network, genes))


def _mlp(network: Network, x: Array, express: Express) -> Array:
    activation = ACTIVATIONS[network.activation or "tanh"]
    for layer in range(network.depth):
        x = Dense(network.width, gain=math.sqrt(3), name=f"layer_{layer}")(x)
        x = activation(express(x, layer))
    return x


def _lime(network: Network, x: Array, express: Express) -> Array:
    """Residual blocks with layer-integrated memory: each reads a mix of all states so far."""
    activation = ACTIVATIONS[network.activation or "silu"]
    additive = network.conditioning == "add"
    x = activation(Dense(network.width, name="input")(x))
    states = [express(x, 0) if additive else x]
    for layer in range(network.depth):
        x = _mix(states) if additive else express(_mix(states), layer)
        x = activation(Dense(2 * network.width, normed=True, name=f"expand_{layer}")(x))
        states.append(states[-1] + Dense(network.width, name=f"contract_{layer}")(x))
    return _mix(states)


def _mix(states: list[Array]) -> Array:
    """A softmax-weighted sum of the states, with weights read from the latest."""
    if len(states) == 1:
        return states[0]
    weights = nn.softmax(Dense(len(states), normed=True, name=f"mix_{len(states) - 1}")(states[-1]))
    first, *rest = (weights[:, index, None] * state for index, state in enumerate(states))
    return sum(rest, first)
