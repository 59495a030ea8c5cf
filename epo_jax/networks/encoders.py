"""Convolutions for observations that are pictures."""

import math

import flax.linen as nn
import jax
from jax import Array

from epo_jax.networks.layers import weights, zeros


def convolutions(image: tuple[int, int, int]) -> list[tuple[int, int, int]]:
    """(channels, kernel size, stride) of each layer, for a picture of this shape.

    >>> convolutions((10, 10, 4)), convolutions((84, 84, 3))
    ([(16, 3, 1)], [(32, 8, 4), (64, 4, 2), (64, 3, 1)])
    """
    side = min(image[:2])
    if side >= 36:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    return [(16, 4, 2), (32, 3, 2)] if side >= 16 else [(16, min(side, 3), 1)]


class Encoder(nn.Module):
    """Flattened pictures, [..., height × width × channels], to flattened feature maps."""

    image: tuple[int, int, int]
    dtype: str = "float32"

    @nn.compact
    def __call__(self, pictures: Array) -> Array:
        x = pictures.reshape(-1, *self.image)
        for layer, (channels, size, stride) in enumerate(convolutions(self.image)):
            shape = size, size, x.shape[-1], channels
            kernel = weights(self, f"kernel_{layer}", shape, math.sqrt(6 / math.prod(shape[:3])))
            x = jax.lax.conv_general_dilated(
                x.astype(self.dtype), kernel.astype(self.dtype), (stride, stride), "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )  # fmt: skip
            x = nn.relu(x + self.param(f"bias_{layer}", zeros, (channels,)))
        return x.reshape(*pictures.shape[:-1], math.prod(x.shape[1:]))
