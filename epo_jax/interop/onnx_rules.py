"""For each of JAX's primitives that policies and stock flax layers use, its nodes in ONNX.

A rule gets the graph, the equation, the inputs and the equation's params. A bfloat16 value is held
as a float32 one that has been rounded.
"""

import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype))


def _rule(function: Rule) -> Rule:
    RULES[function.__name__.lstrip("_")] = function
    return function


def _out(equation: Any) -> Any:
    return equation.outvars[0].aval


def _in(equation: Any, index: int = 0) -> Any:
    return equation.invars[index].aval


def _number(equation: Any, value: float) -> np.ndarray:
    return np.array(value, _in(equation).dtype)


def _refuse(equation: Any) -> ValueError:
    return ValueError(
        f"The policy uses a form of JAX's {equation.primitive.name} that is not translated to "
        "ONNX. A name that ends in .jaxexport would work."
    )


# Element by element

_DIRECT = {
    "add": "Add", "add_any": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg",
    "max": "Max", "min": "Min", "abs": "Abs", "sign": "Sign", "floor": "Floor", "ceil": "Ceil",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "pow": "Pow", "tanh": "Tanh", "sin": "Sin",
    "cos": "Cos", "erf": "Erf", "logistic": "Sigmoid", "lt": "Less", "le": "LessOrEqual",
    "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal", "and": "And", "or": "Or", "not": "Not",
    "stop_gradient": "Identity", "copy": "Identity",
}  # fmt: skip


def _direct(operation: str, g: Any, equation: Any, *inputs: Any, **_: Any) -> Any:
    if operation in ("And", "Or", "Not") and _in(equation).dtype != bool:
        operation = f"Bitwise{operation}"
    return g.add(operation, *inputs)


RULES |= {name: functools.partial(_direct, operation) for name, operation in _DIRECT.items()}
RULES |= {
    "ne": lambda g, e, x, y: g.add("Not", g.add("Equal", x, y)),
    "rem": lambda g, e, x, y: (
        g.add("Sub", x, g.add("Mul", y, g.add("Div", x, y)))
        if _in(e).dtype.kind in "iu"
        else g.add("Mod", x, y, fmod=1)
    ),
    "square": lambda g, e, x: g.add("Mul", x, x),
    "integer_pow": lambda g, e, x, y: g.add("Pow", x, _number(e, y)),
    "rsqrt": lambda g, e, x, **_: g.add("Reciprocal", g.add("Sqrt", x)),
    "log1p": lambda g, e, x, **_: g.add("Log", g.add("Add", x, _number(e, 1))),
    "expm1": lambda g, e, x, **_: g.add("Sub", g.add("Exp", x), _number(e, 1)),
    "erfc": lambda g, e, x: g.add("Sub", _number(e, 1), g.add("Erf", x)),
    "is_finite": lambda g, e, x: g.add("Less", g.add("Abs", x), _number(e, np.inf)),
    "clamp": lambda g, e, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "optimization_barrier": lambda g, e, *inputs: inputs,
}


@_rule
def _round(g: Any, equation: Any, x: Any, rounding_method: Any) -> Any:
    if rounding_method.name != "TO_NEAREST_EVEN":
        raise _refuse(equation)
    return g.add("Round", x)


@_rule
def _convert_element_type(g: Any, equation: Any, x: Any, new_dtype: Any, **_: Any) -> Any:
    if new_dtype == jnp.bfloat16:
        x = g.add("Cast", x, to=TensorProto.BFLOAT16)
    return g.add("Cast", x, to=element_type(new_dtype))


@_rule
def _select_n(g: Any, equation: Any, which: Any, *cases: Any) -> Any:
    if _in(equation).dtype != bool:
        raise _refuse(equation)
    if _out(equation).dtype != bool:
        return g.add("Where", which, cases[1], cases[0])
    return g.add("Or", g.add("And", which, cases[1]), g.add("And", g.add("Not", which), cases[0]))


# Shapes


@_rule
def _reshape(g: Any, equation: Any, x: Any, dimensions: Any = None, **_: Any) -> Any:
    x = x if dimensions is None else g.add("Transpose", x, perm=dimensions)
    return g.reshape(x, _out(equation).shape)


RULES |= {
    "squeeze": lambda g, e, x, **_: g.reshape(x, _out(e).shape),
    "transpose": lambda g, e, x, permutation: g.add("Transpose", x, perm=permutation),
    "concatenate": lambda g, e, *inputs, dimension: g.add("Concat", *inputs, axis=dimension),
    "tile": lambda g, e, x, reps: g.add("Tile", x, g.sizes(reps)),
}


@_rule
def _broadcast_in_dim(g: Any, equation: Any, x: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    shape, had = (
        _out(equation).shape,
        dict(zip(broadcast_dimensions, _in(equation).shape, strict=True)),
    )
    return g.add("Expand", g.reshape(x, [had.get(i, 1) for i in range(len(shape))]), g.sizes(shape))


@_rule
def _iota(g: Any, equation: Any, dtype: Any, shape: Any, dimension: int, **_: Any) -> Any:
    if not isinstance(shape[dimension], int):
        raise _refuse(equation)
    row = np.arange(shape[dimension], dtype=dtype).reshape(-1, *[1] * (len(shape) - dimension - 1))
    return g.add("Expand", row, g.sizes(shape))


@_rule
def _stack(g: Any, equation: Any, *inputs: Any, axis: int) -> Any:
    return g.add("Concat", *(g.add("Unsqueeze", x, [axis]) for x in inputs), axis=axis)


@_rule
def _unstack(g: Any, equation: Any, x: Any, axis: int) -> Any:
    return [g.add("Gather", x, np.int64(i), axis=axis) for i in range(len(equation.outvars))]


@_rule
def _split(g: Any, equation: Any, x: Any, sizes: Any, axis: int) -> Any:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [g.add("Slice", x, g.sizes([start]), g.sizes([end]), [axis]) for start, end in ends]


@_rule
def _slice(
    g: Any, equation: Any, x: Any, start_indices: Any, limit_indices: Any, strides: Any
) -> Any:
    axes, ends = list(range(len(start_indices))), map(g.sizes, (start_indices, limit_indices))
    return g.add("Slice", x, *ends, axes, list(strides or [1] * len(axes)))


@_rule
def _dynamic_slice(g: Any, equation: Any, x: Any, *starts: Any, slice_sizes: Any) -> Any:
    if not all(isinstance(start, np.ndarray) for start in starts):
        raise _refuse(equation)
    limits = [int(start) + size for start, size in zip(starts, slice_sizes, strict=True)]
    return _slice(g, equation, x, list(map(int, starts)), limits, None)


@_rule
def _rev(g: Any, equation: Any, x: Any, dimensions: Any) -> Any:
    count = len(dimensions)
    return g.add("Slice", x, [-1] * count, [-(2**62)] * count, list(dimensions), [-1] * count)


@_rule
def _pad(g: Any, equation: Any, x: Any, value: Any, padding_config: Any) -> Any:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise _refuse(equation)
    return g.add("Pad", x, [*before, *after], value)


@_rule
def _gather(
    g: Any, equation: Any, x: Any, indices: Any, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> Any:
    """One slice at a known place, or whole slices along one axis, as `jnp.take` gives them."""
    if isinstance(indices, np.ndarray) and indices.ndim == 1:
        given = dict(zip(dimension_numbers.start_index_map, indices, strict=True))
        starts = [np.asarray(given.get(axis, 0)) for axis in range(len(slice_sizes))]
        piece = _dynamic_slice(g, equation, x, *starts, slice_sizes=slice_sizes)
        return g.reshape(piece, _out(equation).shape)
    shape, (axis, *others) = _in(equation).shape, dimension_numbers.start_index_map
    whole = tuple(slice_sizes) == (*shape[:axis], 1, *shape[axis + 1 :])
    if others or not whole or tuple(dimension_numbers.collapsed_slice_dims) != (axis,):
        raise _refuse(equation)
    taken = g.add("Gather", x, g.reshape(indices, _in(equation, 1).shape[:-1]), axis=axis)
    offsets, rank = list(dimension_numbers.offset_dims), _out(equation).ndim
    places = offsets[:axis] + [i for i in range(rank) if i not in offsets] + offsets[axis:]
    return g.add("Transpose", taken, perm=np.argsort(places).tolist())


# Sums and products


def _reduce(operation: str, g: Any, equation: Any, x: Any, axes: Any, **_: Any) -> Any:
    if _out(equation).dtype != bool:
        return g.add(operation, x, list(axes), keepdims=0, noop_with_empty_axes=1)
    numbers = g.add(operation, g.add("Cast", x, to=TensorProto.INT32), list(axes), keepdims=0)
    return g.add("Cast", numbers, to=TensorProto.BOOL)


_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
RULES |= {f"reduce_{x}": functools.partial(_reduce, f"Reduce{y}") for x, y in _REDUCTIONS.items()}


@_rule
def _argmax(g: Any, equation: Any, x: Any, axes: Any, index_dtype: Any) -> Any:
    return g.add("Cast", g.add("ArgMax", x, axis=axes[0], keepdims=0), to=element_type(index_dtype))


@_rule
def _dot_general(g: Any, equation: Any, x: Any, y: Any, dimension_numbers: Any, **_: Any) -> Any:
    (summed, other_summed), (batch, other_batch) = dimension_numbers
    ranks = _in(equation).ndim, _in(equation, 1).ndim
    if (
        ranks[1] == 2
        and not batch
        and (tuple(summed), tuple(other_summed)) == ((ranks[0] - 1,), (0,))
    ):
        return g.add("MatMul", x, y)
    left, right = string.ascii_lowercase[: ranks[0]], list(string.ascii_lowercase[-ranks[1] :])
    for ours, theirs in zip([*summed, *batch], [*other_summed, *other_batch], strict=True):
        right[theirs] = left[ours]
    kept = [left[i] for i in batch] + [x for x in left if x not in right]
    kept += [x for x in right if x not in left]
    return g.add("Einsum", x, y, equation=f"{left},{''.join(right)}->{''.join(kept)}")


@_rule
def _conv_general_dilated(g: Any, equation: Any, x: Any, kernel: Any, **params: Any) -> Any:
    inputs, weights, outputs = params["dimension_numbers"]
    if math.prod(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1:
        raise _refuse(equation)
    before, after = zip(*params["padding"], strict=True)
    found = g.add(
        "Conv", g.add("Transpose", x, perm=inputs), g.add("Transpose", kernel, perm=weights),
        strides=params["window_strides"], dilations=params["rhs_dilation"], pads=[*before, *after],
        group=params["feature_group_count"],
    )  # fmt: skip
    return g.add("Transpose", found, perm=np.argsort(outputs).tolist())


def _pool(is_sum: bool, g: Any, equation: Any, x: Any, **params: Any) -> Any:
    """Over the axes between the batch and the channels."""
    window, dilations = (
        params["window_dimensions"],
        params["base_dilation"] + params["window_dilation"],
    )
    if window[0] * window[-1] * math.prod(dilations) > 1:
        raise _refuse(equation)
    order, (before, after) = (
        [0, len(window) - 1, *range(1, len(window) - 1)],
        zip(*params["padding"][1:-1], strict=True),
    )
    shape = {"kernel_shape": window[1:-1], "strides": params["window_strides"][1:-1]}
    x, shape["pads"] = g.add("Transpose", x, perm=order), [*before, *after]
    if is_sum:
        x = g.add("AveragePool", x, count_include_pad=1, **shape)
        x = g.add("Mul", x, _number(equation, math.prod(window)))
    else:
        x = g.add("MaxPool", x, **shape)
    return g.add("Transpose", x, perm=np.argsort(order).tolist())


RULES["reduce_window_sum"] = functools.partial(_pool, True)
RULES["reduce_window_max"] = functools.partial(_pool, False)
