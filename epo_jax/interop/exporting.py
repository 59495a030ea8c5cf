"""A policy as a file that needs only JAX to run."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from epo_jax.agents.policy import Policy
from epo_jax.envs.spaces import Part

_OTHER_FORMATS = {
    ".ckpt", ".csv", ".gif", ".h5", ".json", ".keras", ".mlmodel", ".msgpack", ".npy", ".npz",
    ".onnx", ".pb", ".pickle", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tflite", ".zip",
}  # fmt: skip


def export(policy: Policy, path: str | os.PathLike[str], gene: Any = None) -> None:
    """Write the greedy policy, normalisation included, for any batch size on CPU, GPU or TPU.

    `call` takes a batch of observations and returns actions. For a recurrent policy it is
    `call(observations, memory, rewards)`, and returns the memory too, which starts as zeros.

        export(policy, "policy.jaxexport")
        jax.export.deserialize(bytearray(Path("policy.jaxexport").read_bytes())).call(observations)
    """
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"{path} would hold JAX's own format, whatever its name says. A name that ends in "
            ".jaxexport would work."
        )
    gene, policy = policy.check_gene(gene), jax.device_get(policy)
    (batch,) = jax.export.symbolic_shape("batch")

    def spec(shape: tuple[int, ...], dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    def nest(parts: list[Part], depth: int) -> Any:
        if len(parts[0].path) == depth:
            dtype = np.int32 if parts[0].discrete else np.uint8 if parts[0].pixels else np.float32
            return spec(parts[0].shape, dtype)
        keys = dict.fromkeys(part.path[depth] for part in parts)
        nested = {key: nest([p for p in parts if p.path[depth] == key], depth + 1) for key in keys}
        return tuple(nested.values()) if 0 in keys else nested

    def act(observations: Any, memory: Any = None, rewards: Any = None) -> Any:
        actions, memory = policy.act(observations, memory, gene=gene, reward=rewards)
        return actions if memory is None else (actions, memory)

    inputs = [nest(list(policy.env.observations.parts), 0)]
    if policy.memory_sizes:
        sizes = policy.memory_sizes | {"action": policy.env.actions.size}
        inputs += [{name: spec((size,)) for name, size in sizes.items()}, spec(())]
    exported = jax.export.export(jax.jit(act), platforms=["cpu", "cuda", "tpu"])(*inputs)
    Path(path).write_bytes(exported.serialize())
