"""Small layers that the torsos and heads share."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def uniform(bound: float) -> nn.initializers.Initializer:
    def init(key: Array, shape: tuple[int, ...], dtype: jnp.dtype = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init  # type: ignore[return-value]


def dense(x: Array, features: int, name: str, gain: float = 1.0, bias: bool = True) -> Array:
    """A dense layer of the calling module, with weights from U(±gain / √inputs)."""
    init = uniform(gain / math.sqrt(x.shape[-1])) if gain else nn.initializers.zeros
    return nn.Dense(features, use_bias=bias, kernel_init=init, name=name)(x)


def rms_norm(x: Array, name: str) -> Array:
    return nn.RMSNorm(epsilon=float(jnp.finfo(x.dtype).eps), name=name)(x)
