"""Small layers that the torsos and heads share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array


class Dense(nn.Module):
    """x·W + b, with W from U(±gain / √inputs). With `normed`, x passes an RMSNorm first."""

    features: int
    gain: float = 1.0
    bias: bool = True
    normed: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = x.shape[-1]
        bound = self.gain / math.sqrt(inputs)
        if self.is_initializing():
            self.sow("intermediates", "bound", bound)  # for `new_params`
        draw = functools.partial(jax.random.uniform, dtype=jnp.float32, minval=-bound, maxval=bound)
        kernel = self.param("kernel", draw, (inputs, self.features))
        if self.normed:
            # The norm's gain goes on the kernel, and its divisor on the narrower of x and x·W:
            # the same function for fewer passes over the batch.
            kernel = kernel * self.param("norm", nn.initializers.ones, (inputs,))[:, None]
            scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + jnp.finfo(x.dtype).eps)
            y = (x @ kernel) * scale if self.features < inputs else (x * scale) @ kernel
        else:
            y = x @ kernel
        return y + self.param("bias", nn.initializers.zeros, (self.features,)) if self.bias else y


def new_params(module: nn.Module, key: Array, *inputs: Any) -> dict[str, Any]:
    """Parameters distributed as `module.init` gives them, with all kernels cut from one draw.

    A draw for each layer takes seconds to compile.
    """
    variables = module.init(key, *inputs, mutable=True)
    params = flatten_dict(variables["params"])
    bounds = flatten_dict(variables["intermediates"])
    kernels = [(*path[:-1], "kernel") for path in bounds]
    sizes = [params[path].size for path in kernels]
    noise = jax.lax.split(jax.random.uniform(key, (sum(sizes),), jnp.float32, -1, 1), sizes)
    for path, (bound,), part in zip(kernels, bounds.values(), noise, strict=True):
        params[path] = bound * part.reshape(params[path].shape)
    return unflatten_dict(params)


@jax.custom_jvp
def silu(x: Array) -> Array:
    """x·sigmoid(x) through tanh, which XLA's CPU backend evaluates faster."""
    return x / 2 * (1 + jnp.tanh(x / 2))


@silu.defjvp
def _silu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = primals[0] / 2
    t = jnp.tanh(half)
    return half * (1 + t), tangents[0] * ((1 + t) * (1 + half * (1 - t)) / 2)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": silu,
    "tanh": jnp.tanh,
    "relu": nn.relu,
    "elu": nn.elu,
    "gelu": nn.gelu,
}
