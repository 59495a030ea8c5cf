"""From an encoder's features back to pictures, or to the actions between two of them."""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.envs.actions import Actions
from epo_jax.envs.observations import Observations
from epo_jax.networks.encoders import convolutions, convolve
from epo_jax.networks.layers import MLP, Dense, weights, zeros
from epo_jax.ops.linalg import log_softmax
from epo_jax.ops.randomness import noise

_HIDDEN = 128


class Decoded(NamedTuple):
    pixels: Array  # [..., the pictures' features], on the scale of `Decoder.target`, or its logits
    log_variance: Any  # of the latents, if they are variational


class Decoder(nn.Module):
    """The convolutional encoder's layers, backwards.

    If it is `variational`, an encoder's features are the mean of a Gaussian, whose variance it
    reads from them. So any encoder will do, and acting needs the mean alone.
    """

    pictures: Observations
    variational: bool
    logits: bool = False
    gap: int = 0  # it predicts the picture after this many actions

    @nn.compact
    def __call__(self, mean: Array, key: Array | None = None, actions: Any = None) -> Decoded:
        """Without `key`, from the mean itself. `actions` are encoded, [..., gap, size]."""
        x, log_variance = mean, None
        if self.variational:
            # Narrow at first, or its noise would drown an untrained encoder's features.
            log_variance = MLP((_HIDDEN, mean.shape[-1]), name="log_variance")(mean) - 4
            log_variance = jnp.clip(log_variance, -20, 4)
            if key is not None:
                x = mean + jnp.exp(log_variance / 2) * noise(jax.random.normal, key, mean.shape)
        if self.gap:
            x = jnp.concatenate([x, actions.reshape(*x.shape[:-1], -1)], axis=-1)
        rows = nn.relu(Dense(_HIDDEN, math.sqrt(6), name="hidden")(x.reshape(-1, x.shape[-1])))
        parts = enumerate(self.pictures.parts)
        pixels = jnp.concatenate([self._picture(rows, x.image, i) for i, x in parts], axis=-1)
        return Decoded(pixels.reshape(*mean.shape[:-1], -1), log_variance)

    @nn.nowrap
    def target(self, observations: Observations, features: Array) -> Array:
        """The pictures among whole observations' features, each over its bound."""
        pieces = observations.split(features.astype(jnp.float32))
        return jnp.concatenate([pieces[x] / x.scale for x in self.pictures.parts], axis=-1)

    def _picture(self, rows: Array, image: Any, index: int) -> Array:
        layers, shapes = convolutions(image), [image]
        for channels, size, stride in layers:
            shapes.append((*((side - size) // stride + 1 for side in shapes[-1][:2]), channels))
        x = Dense(math.prod(shapes[-1]), math.sqrt(6), name=f"maps_{index}")(rows)
        x = x.reshape(-1, *shapes[-1])
        for layer, (channels, size, stride) in reversed(list(enumerate(layers))):
            shape, name = shapes[layer], f"{layer}_{index}"
            bound = stride / size / math.sqrt(channels)
            kernel = weights(self, f"kernel_{name}", (size, size, shape[2], channels), bound)
            forward = functools.partial(convolve, kernel=kernel, stride=stride)
            _, transposed = jax.vjp(forward, jnp.zeros((len(rows), *shape), jnp.float32))
            x = transposed(nn.relu(x))[0] + self.param(f"bias_{name}", zeros, shape[2:])
        return x.reshape(len(rows), -1)


def action_error(space: Actions, guess: Array, action: Array) -> Array:
    """Cross-entropy for each discrete choice, and the mean squared error of any numbers."""
    log_probs, numbers = _read(space, guess)
    one_hots, truth = jnp.split(space.encode(action), [sum(space.choices)], axis=-1)
    error = -(log_probs * one_hots).sum(axis=-1)
    return error + jnp.square(numbers - truth).mean(axis=-1) if space.numbers else error


def guess_entropy(space: Actions, guess: Array) -> Array:
    """Of the discrete choices."""
    log_probs, _ = _read(space, guess)
    return -(jnp.exp(log_probs) * log_probs).sum(axis=-1)


def _read(space: Actions, guess: Array) -> tuple[Array, Array]:
    *logits, numbers = jax.lax.split(guess, [*space.choices, space.numbers], axis=guess.ndim - 1)
    return jnp.concatenate([numbers[..., :0], *map(log_softmax, logits)], axis=-1), numbers
