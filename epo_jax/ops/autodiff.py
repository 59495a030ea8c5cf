"""Choosing how reverse mode runs, without giving up forward mode as `jax.custom_vjp` does."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Map = Callable[[Array, Array], Array]


def linear_map(forward: Map, transpose: Map, tangent: Array, residual: Array) -> Array:
    """`forward(tangent, residual)`, for a JVP rule. Reverse mode calls `transpose` in its place.

    JAX's own `linear_call` does the same, but not under `jax.vmap`.
    """
    return _primitive.bind(tangent, residual, forward=forward, transpose=transpose)


def _apply(tangent: Array, residual: Array, *, forward: Map, transpose: Map) -> Array:
    return forward(tangent, residual)


def _shape(*shapes: Any, forward: Map, transpose: Map) -> Any:
    return jax.make_jaxpr(forward)(*shapes).out_avals[0]


def _jvp(primals: Any, tangents: Any, *, forward: Map, transpose: Map) -> Any:
    return jax.jvp(forward, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangent: Any, _: Any, residual: Array, *, forward: Map, transpose: Map) -> Any:
    return transpose(ad.instantiate_zeros(cotangent), residual), None


def _batch(arrays: Any, axes: Any, *, forward: Map, transpose: Map) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    tangent, in_axes = batching.bdim_at_front(arrays[0], axes[0], size), (0, axes[1])
    maps = jax.vmap(forward, in_axes), jax.vmap(transpose, in_axes)
    return linear_map(*maps, tangent, arrays[1]), 0


_primitive = Primitive("linear_map")
_primitive.def_impl(_apply)
_primitive.def_abstract_eval(_shape)
mlir.register_lowering(_primitive, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
