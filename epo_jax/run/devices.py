"""The only `pmap`: an algorithm's one-device functions, run on every device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.trainer import DEVICE_AXIS, AnyState, Metrics, Trainer
from epo_jax.run.hosts import Hosts
from epo_jax.settings import ConfigError

Devices = tuple[Any, ...]


def choose(devices: Sequence[Any] | None) -> Devices:
    if devices is None:
        return tuple(jax.devices())
    listed = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
    if not listed or not devices or len(set(devices)) < len(devices):
        raise ConfigError(
            f"devices={devices!r} must be a list of different devices, such as jax.devices()[:1]."
        )
    Hosts(devices)  # which refuses some
    return tuple(devices)


def memory_each(devices: Devices) -> int:
    """Bytes for each device. CPU devices share the host's."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    limit = (local[0].memory_stats() or {}).get("bytes_limit")
    return limit or psutil.virtual_memory().total // len(local)


def start(devices: Devices, trainer: Trainer, key: Array, init: Policy | None = None) -> AnyState:
    """The first state. Its `per_device` has a leading axis of this host's devices."""
    shared, per_device = _first(devices)(trainer, jax.random.key_data(key), init, _places(devices))
    return shared.replace(per_device=per_device)


def advance(
    devices: Devices, trainer: Trainer, state: AnyState, count: int, rows: int
) -> tuple[AnyState, Metrics]:
    """Run `count` generations, which fill the first of the metrics' `rows`.

    Only `rows` is compiled in, so chunks of any length up to it share one program. The old state
    stays whole, so that it can be saved if the chunk is interrupted.
    """
    arguments = (
        trainer,
        state.replace(per_device=None),
        state.per_device,
        count,
        rows,
        _places(devices),
    )
    shared, per_device, metrics = _later(devices)(*arguments)
    return shared.replace(per_device=per_device), metrics


def metric_names(devices: Devices, trainer: Trainer, state: AnyState, rows: int) -> list[str]:
    """Those that `advance` would give. Its trace is kept for when it runs."""
    arguments = trainer, state.replace(per_device=None), state.per_device, 1, rows, _places(devices)
    return list(_later(devices).lower(*arguments).out_info[2])  # type: ignore[attr-defined]


def _places(devices: Devices) -> np.ndarray:
    """Something to split over devices, which pmap insists on."""
    return np.zeros(sum(device.process_index == jax.process_index() for device in devices))


@functools.cache
def _first(devices: Devices) -> Callable[..., Any]:
    axes = None, None, None, 0
    return jax.pmap(_start, DEVICE_AXIS, devices=devices, in_axes=axes, out_axes=(None, 0))


@functools.cache
def _later(devices: Devices) -> Callable[..., Any]:
    return jax.pmap(
        _chunk,
        DEVICE_AXIS,
        devices=devices,
        in_axes=(None, None, 0, None, None, 0),
        out_axes=(None, 0, None),
        static_broadcasted_argnums=4,
    )


def _start(trainer: Trainer, key: Array, init: Policy | None, _: Array) -> tuple[AnyState, Any]:
    state = _strongly_typed(trainer.init(key, init))
    return state.replace(per_device=None), state.per_device


def _chunk(
    trainer: Trainer, shared: AnyState, per_device: Any, count: Array, rows: int, _: Array
) -> tuple[AnyState, Any, Metrics]:
    state = shared.replace(per_device=per_device)
    # Jitted, so that finding the metrics' shapes is not a second trace.
    step = jax.jit(type(trainer).step)

    def record(index: Array, carry: tuple[AnyState, Metrics]) -> tuple[AnyState, Metrics]:
        state, row = step(trainer, carry[0])
        return state, jax.tree.map(lambda column, x: column.at[index].set(x), carry[1], row)

    row = jax.eval_shape(step, trainer, state)[1]
    table = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), row)
    state, table = jax.lax.fori_loop(0, count, record, (state, table))
    return state.replace(per_device=None), state.per_device, table


def _strongly_typed(state: AnyState) -> AnyState:
    """A weak type that a generation makes strong would compile the next chunk again."""
    return jax.tree.map(
        lambda x: jnp.asarray(x).astype(jax.typeof(x).dtype) if jax.typeof(x).weak_type else x,
        state,
    )
