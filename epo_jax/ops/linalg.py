"""Matrix products and short reductions, arranged for the backend that runs them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as apart

_SHORT = 8
_NARROW = 64


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(rows: Array, kernel: Array, dtype: str = "float32") -> Array:
    """rows·kernel. With "bfloat16" the factors are rounded to it, and the sums are not.

    >>> matmul(jnp.ones((1, 3)), jnp.ones((3, 2))).tolist()
    [[3.0, 3.0]]
    """
    if dtype == "float32":
        # One row under a narrow head, as in evolution strategies, is quicker the other way round.
        tiny = rows.shape[0] == 1 and kernel.shape[1] <= _SHORT
        return (apart(kernel.T) @ rows[0])[None] if tiny else rows @ kernel
    return jnp.matmul(rows.astype(dtype), kernel.astype(dtype), preferred_element_type=jnp.float32)


def _forward(rows: Array, kernel: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    return matmul(rows, kernel, dtype), (rows, kernel)


def _backward(dtype: str, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    rows, kernel = saved

    def plain() -> Array:
        return matmul(rows.T, gradient, dtype)

    def transposed_first() -> Array:
        # A CPU's quickest product cannot read a transposed factor. Copying a narrow one pays.
        if rows.shape[1] <= gradient.shape[1]:
            return matmul(apart(rows.T), gradient, dtype)
        return apart(matmul(apart(gradient.T), rows, dtype)).T

    narrow = min(kernel.shape) <= _NARROW
    by_kernel = (
        jax.lax.platform_dependent(cpu=transposed_first, default=plain) if narrow else plain()
    )
    return matmul(gradient, kernel.T, dtype).astype(rows.dtype), by_kernel.astype(kernel.dtype)


matmul.defvjp(_forward, _backward)


def row_sum(x: Array) -> Array:
    """The sum over the last axis. A short one is spelt out, so that it fuses with its inputs."""
    return _reduce(x, jnp.add, jnp.sum)


def log_softmax(x: Array) -> Array:
    """Over the last axis, which may be short."""
    shifted = x - _reduce(jax.lax.stop_gradient(x), jnp.maximum, jnp.max)[..., None]
    return shifted - jnp.log(row_sum(jnp.exp(shifted)))[..., None]


def _reduce(x: Array, pair: Callable[..., Array], whole: Callable[..., Array]) -> Array:
    if x.shape[-1] > _SHORT:
        return whole(x, axis=-1)
    return functools.reduce(pair, jnp.unstack(x, axis=-1))


def norm(x: Array) -> Array:
    """The length along the last axis: at least 1e-12, with a gradient of 0 at the origin."""
    return jnp.sqrt(jnp.maximum(jnp.square(x).sum(axis=-1), 1e-24))


def unit(x: Array) -> Array:
    """Scaled to length 1 along the last axis."""
    return x / norm(x)[..., None]
