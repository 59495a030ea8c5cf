"""Keeping the processes of a `jax.distributed` run in step. With one, all of this is free."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from epo_jax.settings import ConfigError


def is_first() -> bool:
    """Whether this is the process that writes."""
    return jax.process_index() == 0


def from_first(action: Callable[[], Any]) -> Any:
    """Act on the first process, and give all its result, a dict of arrays, or its error."""
    if jax.process_count() == 1:
        return action()
    outcome: dict[str, Any] = {}
    try:
        outcome["result"] = action() if is_first() else None
    except (ConfigError, OSError) as error:
        outcome = {"error": str(error), "refused": isinstance(error, ConfigError)}
    data = np.frombuffer(serialization.msgpack_serialize(outcome), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    data = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    shared: Any = serialization.msgpack_restore(np.asarray(data, np.uint8).tobytes())
    if "error" in shared:
        raise (ConfigError if shared["refused"] else OSError)(shared["error"])
    return shared["result"]


def largest(*numbers: int) -> list[int]:
    """Of each number, the largest on any process."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def joined(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """All processes' arrays, joined along their first axis."""
    if jax.process_count() == 1:
        return arrays
    return multihost_utils.process_allgather(arrays, tiled=True)


def own_part(array: Any, shape: tuple[int, ...]) -> Any:
    """The inverse of `joined`, for a part of this shape."""
    return array.reshape(jax.process_count(), *shape)[jax.process_index()]
