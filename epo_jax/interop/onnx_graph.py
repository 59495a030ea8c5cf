"""From a jaxpr with one symbolic size, the batch, to an ONNX model."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
import onnx
from jax.interpreters import partial_eval
from onnx import helper, numpy_helper

from epo_jax.interop.onnx_rules import RULES, element_type

OPSET, IR_VERSION = 18, 8

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


class Tensor(NamedTuple):
    """A value that depends on the inputs. All others are NumPy arrays, computed on the spot."""

    name: str


class Graph:
    def __init__(self, first_input: str, batch: Any) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.numbers, self.batch = itertools.count(), batch
        self.batch_size = self.add("Shape", Tensor(first_input), end=1)

    def add(self, operation: str, *inputs: Any, **attributes: Any) -> Tensor:
        """A list among the `inputs` is a constant of int64."""
        names, output = list(map(self._name, inputs)), f"t{next(self.numbers)}"
        self.nodes.append(helper.make_node(operation, names, [output], **attributes))
        return Tensor(output)

    def sizes(self, shape: Sequence[Any]) -> Tensor:
        """Each is a number, or a multiple of the batch."""
        multiples = [
            size // self.batch if jax.export.is_symbolic_dim(size) else 0 for size in shape
        ]
        rest = [size - n * self.batch for size, n in zip(shape, multiples, strict=True)]
        return self.add("Add", self.add("Mul", self.batch_size, multiples), rest)

    def reshape(self, x: Any, shape: Sequence[Any]) -> Tensor:
        symbolic = list(map(jax.export.is_symbolic_dim, shape))
        if sum(symbolic) > 1 or 0 in shape:
            return self.add("Reshape", x, self.sizes(shape), allowzero=1)
        return self.add(
            "Reshape", x, [-1 if s else n for s, n in zip(symbolic, shape, strict=True)]
        )

    def run(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(program, "jaxpr", program)
        values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        values |= zip(jaxpr.invars, inputs, strict=True)

        def read(var: Any) -> Any:
            value = var.val if isinstance(var, jax.extend.core.Literal) else values[var]
            return value if isinstance(value, Tensor) else np.asarray(value, var.aval.dtype)

        for equation in jaxpr.eqns:
            outputs = self._translate(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, outputs, strict=True)
        return list(map(read, jaxpr.outvars))

    def _translate(self, equation: Any, inputs: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if primitive.name == "cond" and not isinstance(inputs[0], Tensor):
            return self.run(params["branches"][int(inputs[0])], inputs[1:])
        sizes = [size for var in equation.outvars for size in var.aval.shape]
        sizes += jax.tree.leaves(params)
        if not any(isinstance(x, Tensor) or jax.export.is_symbolic_dim(x) for x in inputs + sizes):
            outputs = primitive.bind(*inputs, **params)
        elif primitive.name in RULES:
            outputs = RULES[primitive.name](self, equation, *inputs, **params)
        else:
            raise ValueError(
                f"The policy uses JAX's {primitive.name}, which is not translated to ONNX. A name "
                "that ends in .jaxexport would work."
            )
        return list(outputs) if primitive.multiple_results else [outputs]

    def _name(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return value.name
        array = np.array(value, np.int64) if isinstance(value, list) else np.asarray(value)
        array = array.astype(helper.tensor_dtype_to_np_dtype(element_type(array.dtype)))
        self.constants.append(numpy_helper.from_array(array, f"c{next(self.numbers)}"))
        return self.constants[-1].name


def to_model(program: Any, inputs: list[str], outputs: list[str]) -> bytes:
    """The first axis of each input and output is the batch."""

    def declared(names: list[str], arrays: list[Any]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, element_type(x.dtype), ["batch", *x.shape[1:]])
            for name, x in zip(names, arrays, strict=True)
        ]

    graph = Graph(inputs[0], program.in_avals[0].shape[0])
    jaxpr, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(outputs), instantiate=True)
    found = graph.run(jax.extend.core.ClosedJaxpr(jaxpr, program.consts), list(map(Tensor, inputs)))
    for name, value in zip(outputs, found, strict=True):
        graph.add("Identity", value)
        graph.nodes[-1].output[0] = name
    ends = declared(inputs, program.in_avals), declared(outputs, program.out_avals)
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", *ends, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="epo_jax",
    )
    onnx.checker.check_model(model)
    return model.SerializeToString()
