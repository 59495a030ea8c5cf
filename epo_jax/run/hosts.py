"""Keeping the processes that share a run in step. With one, all of this is free."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from epo_jax.settings import ConfigError

_votes = itertools.count()


class Hosts:
    """The processes that own these devices: this one alone, or all of `jax.distributed`."""

    def __init__(self, devices: Sequence[Any]) -> None:
        owners = {device.process_index for device in devices}
        if owners != {jax.process_index()} and len(owners) != jax.process_count():
            raise ConfigError(
                f"devices lie on the processes {sorted(owners)}, and this is process "
                f"{jax.process_index()}. jax.devices() or jax.local_devices() would work."
            )
        self.count = len(owners)
        self.index = jax.process_index() if self.count > 1 else 0

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes."""
        return self.index == 0

    def from_first(self, action: Callable[[], Any]) -> Any:
        """Act on the first process, and give all its result, or its error.

        The result must be text, or a dict of arrays.
        """
        if self.count == 1:
            return action()
        outcome: dict[str, Any] = {}
        try:
            outcome["result"] = action() if self.is_first else None
        except (ConfigError, OSError) as error:
            outcome = {"error": str(error), "refused": isinstance(error, ConfigError)}
        data = np.frombuffer(serialization.msgpack_serialize(outcome), np.uint8)
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
        data = multihost_utils.broadcast_one_to_all(np.resize(data, size))
        shared: Any = serialization.msgpack_restore(np.asarray(data, np.uint8).tobytes())
        if "error" in shared:
            raise (ConfigError if shared["refused"] else OSError)(shared["error"])
        return shared["result"]

    def largest(self, *numbers: int) -> list[int]:
        """Of each number, the largest on any process."""
        if self.count == 1:
            return list(numbers)
        return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()

    def joined(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """All processes' arrays, joined along their first axis."""
        return arrays if self.count == 1 else multihost_utils.process_allgather(arrays, tiled=True)

    def own_part(self, array: Any, shape: tuple[int, ...]) -> Any:
        """The inverse of `joined`, for a part of this shape."""
        return array.reshape(self.count, *shape)[self.index]


def preempted() -> bool:
    """Whether `jax.distributed` has swallowed a SIGTERM that came before `train` was called."""
    enabled = (
        jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]
    )
    return enabled and multihost_utils.reached_preemption_sync_point(next(_votes))
