"""Keeping the processes that share a run in step. With one, all of this is free."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from epo_jax.settings import ConfigError

_PIECE = 2**26  # bytes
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
        """Whether this is the process that keeps the run's folder."""
        return self.index == 0

    def from_first(self, action: Callable[[], Any]) -> Any:
        """Act on the first process, and give all its result, or its error.

        The result may hold text, numbers and arrays, in dicts.
        """
        if self.count == 1:
            return action()
        outcome: dict[str, Any] = {}
        try:
            outcome["result"] = action() if self.is_first else None
        except (ConfigError, OSError) as error:
            outcome = {"error": str(error), "refused": isinstance(error, ConfigError)}
        shared: Any = serialization.msgpack_restore(
            _broadcast(serialization.msgpack_serialize(outcome))
        )
        if "error" in shared:
            raise (ConfigError if shared["refused"] else OSError)(shared["error"])
        return shared["result"]

    def largest(self, *numbers: int) -> list[int]:
        """Of each number, the largest on any process."""
        if self.count == 1:
            return list(numbers)
        return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()

    def on_each(self, action: Callable[[], None]) -> None:
        """Act on every process. If one cannot write, all raise an `OSError`."""
        failure = None
        try:
            action()
        except OSError as error:
            failure = error
        (failed,) = self.largest(self.index if failure else -1)
        if failed >= 0:
            raise failure or OSError(f"Process {failed} cannot write to the run's folder.")

    def own_part(self, array: np.ndarray) -> np.ndarray:
        """This process's share of the first axis."""
        return np.split(array, self.count)[self.index]


def _broadcast(data: bytes) -> bytes:
    """The first process's bytes. They go in pieces, as JAX counts in 32 bits."""

    def send(piece: bytes, size: int) -> bytes:
        padded = np.frombuffer(piece.ljust(size, b"\0")[:size], np.uint8)
        return np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes()

    size = int.from_bytes(send(len(data).to_bytes(8), 8))
    starts = range(0, size, _PIECE)
    return b"".join(send(data[at : at + _PIECE], min(_PIECE, size - at)) for at in starts)


def preempted() -> bool:
    """Whether `jax.distributed` has swallowed a SIGTERM that came before `train` was called."""
    enabled = (
        jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]
    )
    return enabled and multihost_utils.reached_preemption_sync_point(next(_votes))
