"""Convolutions for observations that are pictures."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from epo_jax.envs.observations import Observations, Part
from epo_jax.networks.layers import Dense, weights, zeros
from epo_jax.ops.linalg import matmul


def convolutions(image: tuple[int, int, int]) -> list[tuple[int, int, int]]:
    """(channels, kernel size, stride) of each layer, for a picture of this shape.

    >>> convolutions((10, 10, 4)), convolutions((84, 84, 3))
    ([(16, 3, 1)], [(32, 8, 4), (64, 4, 2), (64, 3, 1)])
    """
    side = min(image[:2])
    if side >= 36:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    return [(16, 4, 2), (32, 4, 2)] if side >= 16 else [(16, min(side, 3), 1)]


class Encoder(nn.Module):
    """The features of whole observations to the flattened feature maps of their `pictures`."""

    observations: Observations
    pictures: Observations
    dtype: str = "float32"

    @nn.compact
    def __call__(self, features: Array) -> Array:
        maps = []
        for index, part in enumerate(self.pictures.parts):
            pixels = self.observations.take([part], features)
            maps.append(self._convolve(part, pixels, suffix=f"_{index}" if index else ""))
        return jnp.concatenate(maps, axis=-1)

    def _convolve(self, part: Part, pixels: Array, suffix: str) -> Array:
        assert part.image is not None
        x = (pixels.astype(jnp.float32) / part.scale).reshape(-1, *part.image)
        for layer, (channels, size, stride) in enumerate(convolutions(part.image)):
            shape = size, size, x.shape[-1], channels
            bound = math.sqrt(6 / math.prod(shape[:3]))
            kernel = weights(self, f"kernel_{layer}{suffix}", shape, bound)
            x = convolve(x, kernel, stride, self.dtype)
            x = nn.relu(x + self.param(f"bias_{layer}{suffix}", zeros, (channels,)))
        return x.reshape(*pixels.shape[:-1], math.prod(x.shape[1:]))


class Projected(nn.Module):
    """An encoder, and then a linear map to fewer features."""

    encoder: nn.Module
    latents: int

    @nn.compact
    def __call__(self, features: Array) -> Array:
        return Dense(self.latents, math.sqrt(3), name="latents")(self.encoder(features))


def convolve(x: Array, kernel: Array, stride: int, dtype: str = "float32") -> Array:
    """[pictures, height, width, channels] under a kernel [size, size, in, out], unpadded."""
    by_patches = functools.partial(_by_patches, stride, dtype)
    native = functools.partial(_native, stride, dtype)
    return jax.lax.platform_dependent(x, kernel, cpu=by_patches, default=native)


def _native(stride: int, dtype: str, x: Array, kernel: Array) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    factors = (x, kernel) if dtype == "float32" else (x.astype(dtype), kernel.astype(dtype))
    y = jax.lax.conv_general_dilated(*factors, (stride, stride), "VALID", dimension_numbers=layout)
    return y.astype(x.dtype)


def _by_patches(stride: int, dtype: str, x: Array, kernel: Array) -> Array:
    """The same as one matrix product, since a CPU's convolutions are slow inside a loop.

    The stride divides the kernel's size, so over blocks of stride × stride pixels it becomes 1.
    """

    def blocks(x: Array) -> Array:
        count, height, width, channels = x.shape
        rows, columns = height // stride, width // stride
        x = x[:, : rows * stride, : columns * stride].reshape(
            count, rows, stride, columns, stride * channels
        )
        return x.swapaxes(2, 3).reshape(count, rows, columns, stride * stride * channels)

    x, kernel = blocks(x), blocks(jnp.moveaxis(kernel, -1, 0))
    features, size = kernel.shape[:2]
    rows, columns = (side - size + 1 for side in x.shape[1:3])
    taps = [x[:, i : i + rows, j : j + columns] for i, j in np.ndindex(size, size)]
    patches = jnp.concatenate(taps, axis=-1).reshape(-1, kernel[0].size)
    return matmul(patches, kernel.reshape(features, -1).T, dtype).reshape(
        -1, rows, columns, features
    )
