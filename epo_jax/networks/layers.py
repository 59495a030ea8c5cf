"""Small layers that the torsos and heads share."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from epo_jax.ops.linalg import matmul

zeros = nn.initializers.constant(0, jnp.float32)
ones = nn.initializers.constant(1, jnp.float32)


class Expression(NamedTuple):
    """What the genes do to one layer, each [genes, features], for rows that cycle through them."""

    scale: Array | None
    shift: Array

    def apply(self, rows: Array) -> Array:
        cycles = rows.reshape(-1, *self.shift.shape)
        cycles = cycles if self.scale is None else cycles * self.scale
        return (cycles + self.shift).reshape(rows.shape)


class Dense(nn.Module):
    """x·W + b, with W from U(±gain / √inputs). With `normed`, x passes an RMSNorm first."""

    features: int
    gain: float = 1.0
    bias: bool = True
    normed: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array, then: Expression | None = None) -> Array:
        *batch, inputs = x.shape
        x = x.reshape(-1, inputs)
        kernel = weights(self, "kernel", (inputs, self.features), self.gain / math.sqrt(inputs))
        if self.normed:
            # The norm's gain goes on the kernel, and its divisor on the narrower of x and x·W:
            # the same function for fewer passes over the batch.
            kernel = kernel * self.param("norm", ones, (inputs,))[:, None]
            scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + jnp.finfo(x.dtype).eps)
            if self.features < inputs:
                y = matmul(x, kernel, self.dtype) * scale
            else:
                y = matmul(x * scale, kernel, self.dtype)
        else:
            y = matmul(x, kernel, self.dtype)
        bias = self.param("bias", zeros, (self.features,)) if self.bias else 0.0
        if then is None:
            y = y + bias
        else:  # likewise, the bias goes into the genes' shift
            bias = bias if then.scale is None else bias * then.scale
            y = Expression(then.scale, then.shift + bias).apply(y)
        return y.reshape(*batch, self.features)


class MLP(nn.Module):
    """Dense layers of these sizes, with SiLU between them."""

    sizes: tuple[int, ...]
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer, size in enumerate(self.sizes):
            x = Dense(size, self.gain, name=f"layer_{layer}")(silu(x) if layer else x)
        return x


class _Bound(float):
    """Tells `new_params` which parameters are ours, among whatever users' modules sow."""


def weights(module: nn.Module, name: str, shape: tuple[int, ...], bound: float) -> Array:
    """A parameter of `module`, from U(±bound)."""
    if module.is_initializing():
        module.sow("intermediates", name, _Bound(bound), reduce_fn=lambda _, bound: bound)
    draw = functools.partial(jax.random.uniform, dtype=jnp.float32, minval=-bound, maxval=bound)
    return module.param(name, draw, shape)


def new_params(key: Array, inputs: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """For each name's (module, *arguments), parameters distributed as `module.init` gives them.

    Our own layers' are cut from one draw, since a draw for each takes seconds to compile. Any
    other layer keeps what its initialiser gave it, from a key of that module's own.
    """
    variables = {
        name: module.init(jax.random.fold_in(key, index), *arguments, mutable=True)
        for index, (name, (module, *arguments)) in enumerate(inputs.items())
    }
    params, sown = (
        flatten_dict({name: found.get(kind, {}) for name, found in variables.items()})
        for kind in ("params", "intermediates")
    )
    bounds = {path: float(bound) for path, bound in sown.items() if isinstance(bound, _Bound)}
    sizes = [params[path].size for path in bounds]
    noise = jax.lax.split(jax.random.uniform(key, (sum(sizes),), jnp.float32, -1, 1), sizes)
    for (path, bound), part in zip(bounds.items(), noise, strict=True):
        params[path] = bound * part.reshape(params[path].shape)
    return {name: {} for name in inputs} | unflatten_dict(params)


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
