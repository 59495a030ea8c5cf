"""A policy as a program that runs without this package: JAX's own, or ONNX."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from epo_jax.agents.policy import Policy, check_gene
from epo_jax.envs.config import import_extra
from epo_jax.envs.observations import MASK, Part
from epo_jax.store.files import replacing

_OTHER_FORMATS = {
    ".ckpt", ".csv", ".gif", ".h5", ".json", ".keras", ".mlmodel", ".msgpack", ".npy", ".npz",
    ".pb", ".pickle", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tflite", ".zip",
}  # fmt: skip


def export(policy: Policy, path: str | os.PathLike[str], gene: Any = None) -> None:
    """Write the greedy policy, normalisation included, for any batch size.

    A name that ends in .onnx gives ONNX, and any other JAX's own format, for CPU, GPU and TPU.
    That one's `call` takes a batch of observations and returns actions. With memory or options it
    is `call(observations, memory, rewards)`, and returns the memory too, which starts as zeros. An
    encoder alone returns its features.

        export(policy, "policy.jaxexport")
        jax.export.deserialize(bytearray(Path("policy.jaxexport").read_bytes())).call(observations)
    """
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"{path} would hold JAX's own format, whatever its name says. A name that ends in "
            ".jaxexport or .onnx would work."
        )
    gene, policy = check_gene(policy, gene), jax.device_get(policy)
    space = policy.agent.needs("actor")
    if policy.agent.needs("critic").without(space).parts:  # a recurrent one could not keep up
        policy = policy.replace(agent=policy.agent.for_acting())
    (batch,) = jax.export.symbolic_shape("batch")

    def spec(shape: tuple[int, ...], dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    def act(observations: Any, memory: Any = None, rewards: Any = None) -> Any:
        if "actor" not in policy.params:
            return policy.encode(observations)
        actions, memory = policy.act(observations, memory, gene=gene, reward=rewards)
        return actions if memory is None else (actions, memory)

    # A user's module may call len() on its batch, which a symbolic size would not survive.
    call = jax.vmap(act) if policy.agent.has_modules else act
    inputs = [space.nest([spec(part.shape, _input_type(part)) for part in space.parts])]
    if "actor" in policy.params and (memory := policy.agent.initial_memory(())):
        inputs += [{name: spec(x.shape, x.dtype) for name, x in memory.items()}, spec(())]
    if Path(path).suffix.lower() == ".onnx":
        content = _onnx(call, inputs, "action" if "actor" in policy.params else "features")
    else:
        exported = jax.export.export(jax.jit(call), platforms=["cpu", "cuda", "tpu"])(*inputs)
        content = bytes(exported.serialize())
    with replacing(Path(path)) as file:
        file.write(content)


def _onnx(act: Any, inputs: list[Any], result: str) -> bytes:
    def names(roots: list[str], trees: Any) -> list[str]:
        return [
            "/".join([root, *(jax.tree_util.keystr((step,), simple=True) for step in path)])
            for root, tree in zip(roots, trees, strict=False)
            for path, _ in jax.tree.leaves_with_path(tree)
        ]

    graph = import_extra("epo_jax.interop.onnx_graph", "onnx")
    program, outputs = jax.make_jaxpr(act, return_shape=True)(*inputs)
    given = names([result, "next_memory"], outputs if len(inputs) > 1 else [outputs])
    return graph.to_model(program, names(["observation", "memory", "reward"], inputs), given)


def _input_type(part: Part) -> Any:
    if part.role == MASK:
        return np.bool_
    if part.discrete:
        return np.int32
    return np.uint8 if part.dtype == "uint8" else np.float32
