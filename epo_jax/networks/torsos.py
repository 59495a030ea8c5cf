"""From observations and genes to hidden features."""

import math

import flax.linen as nn
from jax import Array

from epo_jax.networks.conditioning import Express, expression
from epo_jax.networks.config import Network
from epo_jax.networks.layers import dense, rms_norm


class Torso(nn.Module):
    """Observations [..., genes, samples, features] to rows of hidden features.

    Rows stay two-dimensional throughout, which is what XLA multiplies fastest.
    """

    network: Network

    @nn.compact
    def __call__(self, observations: Array, genes: Array | None) -> Array:
        if genes is not None and observations.shape[-3:-2] != genes.shape[:-1]:
            raise ValueError(
                f"Observations of shape {observations.shape} and genes of shape {genes.shape} "
                "must be [..., genes, samples, features] and [genes, gene size]."
            )
        express = expression(self.network, genes, 1 if genes is None else observations.shape[-2])
        rows = observations.reshape(-1, observations.shape[-1])
        return (_lime if self.network.torso == "lime" else _mlp)(self.network, rows, express)


def _mlp(network: Network, x: Array, express: Express) -> Array:
    activation = getattr(nn, network.activation or "tanh")
    for layer in range(network.depth):
        x = dense(x, network.width, f"layer_{layer}", gain=math.sqrt(3))
        x = activation(express(x, layer))
    return x


def _lime(network: Network, x: Array, express: Express) -> Array:
    """Residual blocks with layer-integrated memory: each reads a mix of all states so far."""
    activation = getattr(nn, network.activation or "silu")
    additive = network.conditioning == "add"
    x = activation(dense(x, network.width, "input"))
    states = [express(x, 0) if additive else x]
    for layer in range(network.depth):
        x = _mix(states, layer)
        x = rms_norm(x if additive else express(x, layer), f"norm_{layer}")
        x = activation(dense(x, 2 * network.width, f"expand_{layer}"))
        states.append(states[-1] + dense(x, network.width, f"contract_{layer}"))
    return _mix(states, network.depth)


def _mix(states: list[Array], layer: int) -> Array:
    """A softmax-weighted sum of the states, with weights read from the latest."""
    if len(states) == 1:
        return states[0]
    scores = dense(rms_norm(states[-1], f"mix_norm_{layer}"), len(states), f"mix_{layer}")
    weights = nn.softmax(scores)
    first, *rest = (weights[:, index, None] * state for index, state in enumerate(states))
    return sum(rest, first)
