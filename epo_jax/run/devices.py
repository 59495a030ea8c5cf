"""The only `pmap`: an algorithm's one-device functions, run on every device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax import Array

from epo_jax.algorithms.epo import generation
from epo_jax.algorithms.epo import state as states
from epo_jax.algorithms.epo.learning import Metrics
from epo_jax.algorithms.epo.plan import DEVICE_AXIS, Plan
from epo_jax.algorithms.epo.state import State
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
    return tuple(devices)


def memory_each(devices: Devices) -> int:
    """Bytes for each device. CPU devices share the host's."""
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    return limit or psutil.virtual_memory().total // len(devices)


def start(devices: Devices, plan: Plan, key: Array) -> State:
    """The first state. Its slots have a leading axis of devices; all else is replicated."""
    shared, slots = _programs(devices)[0](plan, jax.random.key_data(key))
    return shared.replace(slots=slots)


def advance(
    devices: Devices, plan: Plan, state: State, count: int, rows: int
) -> tuple[State, Metrics]:
    """Run `count` generations, which fill the first of the metrics' `rows`.

    Only `rows` is compiled in, so chunks of any length up to it share one program.
    """
    program = _programs(devices)[1]
    shared, slots, metrics = program(plan, state.replace(slots=None), state.slots, count, rows)
    return shared.replace(slots=slots), metrics


@functools.cache
def _programs(devices: Devices) -> tuple[Callable[..., Any], Callable[..., Any]]:
    pmap = functools.partial(jax.pmap, axis_name=DEVICE_AXIS, devices=devices)
    first = pmap(_start, in_axes=(None, None, 0), out_axes=(None, 0))
    chunk = pmap(
        _chunk,
        in_axes=(None, None, 0, None),
        out_axes=(None, 0, None),
        static_broadcasted_argnums=4,
    )
    # pmap wants at least one argument to split.
    return lambda plan, key: first(plan, key, jnp.zeros(len(devices))), chunk


def _start(plan: Plan, key: Array, _: Array) -> tuple[State, Any]:
    state = _strongly_typed(states.init(plan, key))
    return state.replace(slots=None), state.slots


def _chunk(
    plan: Plan, shared: State, slots: Any, count: Array, rows: int
) -> tuple[State, Any, Metrics]:
    state = shared.replace(slots=slots)
    step = jax.jit(generation.step)  # so that finding the metrics' shapes is not a second trace

    def record(index: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, row = step(plan, carry[0])
        return state, jax.tree.map(lambda column, x: column.at[index].set(x), carry[1], row)

    _, row = jax.eval_shape(step, plan, state)
    table = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), row)
    state, table = jax.lax.fori_loop(0, count, record, (state, table))
    return state.replace(slots=None), state.slots, table


def _strongly_typed(state: State) -> State:
    """A weak type that a generation makes strong would compile the next chunk again."""
    return jax.tree.map(
        lambda x: jnp.asarray(x).astype(jax.typeof(x).dtype) if jax.typeof(x).weak_type else x,
        state,
    )
