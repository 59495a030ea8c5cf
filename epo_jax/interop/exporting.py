"""A policy as a file that needs only JAX to run."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from epo_jax.agents.policy import Policy, check_gene
from epo_jax.envs.observations import MASK, Part

_OTHER_FORMATS = {
    ".ckpt", ".csv", ".gif", ".h5", ".json", ".keras", ".mlmodel", ".msgpack", ".npy", ".npz",
    ".onnx", ".pb", ".pickle", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tflite", ".zip",
}  # fmt: skip


def export(policy: Policy, path: str | os.PathLike[str], gene: Any = None) -> None:
    """Write the greedy policy, normalisation included, for any batch size on CPU, GPU or TPU.

    `call` takes a batch of observations and returns actions. With memory or options it is
    `call(observations, memory, rewards)`, and returns the memory too, which starts as zeros. An
    encoder alone returns its features.

        export(policy, "policy.jaxexport")
        jax.export.deserialize(bytearray(Path("policy.jaxexport").read_bytes())).call(observations)
    """
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"{path} would hold JAX's own format, whatever its name says. A name that ends in "
            ".jaxexport would work."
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

    inputs = [space.nest([spec(part.shape, _input_type(part)) for part in space.parts])]
    if "actor" in policy.params and (memory := policy.agent.initial_memory(())):
        inputs += [{name: spec(x.shape, x.dtype) for name, x in memory.items()}, spec(())]
    exported = jax.export.export(jax.jit(act), platforms=["cpu", "cuda", "tpu"])(*inputs)
    Path(path).write_bytes(exported.serialize())


def _input_type(part: Part) -> Any:
    if part.role == MASK:
        return np.bool_
    if part.discrete:
        return np.int32
    return np.uint8 if part.dtype == "uint8" else np.float32
