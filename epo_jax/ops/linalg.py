"""Matrix products and short reductions, arranged for the backend that runs them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier as apart

from epo_jax.ops.autodiff import linear_map

_SHORT = 8
_NARROW = 64


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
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


@functools.partial(matmul.defjvp, symbolic_zeros=True)
def _matmul_jvp(
    dtype: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (rows, kernel), (d_rows, d_kernel) = primals, tangents
    rows_type, kernel_type, terms = rows.dtype, kernel.dtype, []
    if not isinstance(d_rows, SymbolicZero):
        by_rows = linear_map(
            lambda tangent, kernel: matmul(tangent, kernel, dtype),
            lambda gradient, kernel: matmul(gradient, kernel.T, dtype).astype(rows_type),
            d_rows,
            kernel,
        )
        terms.append(by_rows)
    if not isinstance(d_kernel, SymbolicZero):
        by_kernel = linear_map(
            lambda tangent, rows: matmul(rows, tangent, dtype),
            lambda gradient, rows: _kernel_gradient(rows, gradient, dtype).astype(kernel_type),
            d_kernel,
            rows,
        )
        terms.append(by_kernel)
    return matmul(rows, kernel, dtype), functools.reduce(jnp.add, terms)


def _kernel_gradient(rows: Array, gradient: Array, dtype: str) -> Array:
    """rowsᵀ·gradient."""

    def plain() -> Array:
        return matmul(rows.T, gradient, dtype)

    def transposed_first() -> Array:
        # A CPU's quickest product cannot read a transposed factor. Copying a narrow one pays.
        if rows.shape[1] <= gradient.shape[1]:
            return matmul(apart(rows.T), gradient, dtype)
        return apart(matmul(apart(gradient.T), rows, dtype)).T

    if min(rows.shape[1], gradient.shape[1]) > _NARROW:
        return plain()
    return jax.lax.platform_dependent(cpu=transposed_first, default=plain)


def row_sum(x: Array) -> Array:
    """The sum over the last axis. A short one is spelt out, so that it fuses with its inputs."""
    return _reduce(x, jnp.add, jnp.sum)


def finite_rows(x: Array) -> Array:
    """Whether all numbers along the last axis are finite."""
    if x.dtype == jnp.uint8:
        return jnp.ones(x.shape[:-1], bool)
    return row_sum(x * 0) == 0  # x·0 is 0 unless x is infinite or NaN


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
