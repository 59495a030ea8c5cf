"""The training loop on the host."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from tqdm.auto import tqdm

from epo_jax.algorithms import METHODS
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.state import State
from epo_jax.policy import Policy
from epo_jax.run import devices as pool
from epo_jax.settings import ConfigError, is_tracer

Metrics = dict[str, Any]
Callback = Callable[[Metrics], bool | None]

_CHUNK_ROWS = 256  # the most generations between two returns to the host
_CHUNK_SECONDS = 0.25  # long enough to hide dispatch, short enough for the bar and Ctrl-C


class Result(struct.PyTreeNode):
    """A finished run. `metrics` has one row for each generation."""

    state: State
    policy: Policy
    metrics: Metrics


class Algorithm(NamedTuple):
    """`state = init(key)`, then `state, metrics = step(state)` for each generation."""

    init: Callable[[Array], State]
    step: Callable[[State], tuple[State, Metrics]]


def build(config: Config, *, devices: Sequence[Any] | None = None) -> Algorithm:
    """The pure, compiled functions that `train` runs, for a loop of your own.

    init, step = build(Config(env="CartPole-v1"))
    state, metrics = step(init(jax.random.key(0)))
    """
    chosen, plan = _prepare(config, devices)

    def step(state: State) -> tuple[State, Metrics]:
        state, table = pool.advance(chosen, plan, state, 1, _CHUNK_ROWS)
        return state, _first_row(table)

    return Algorithm(lambda key: pool.start(chosen, plan, _checked(key)), step)


def train(
    config: Config,
    key: Array,
    *,
    devices: Sequence[Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    """Train on `devices`, by default all of them.

    `callback` gets each generation's metrics, and stops the run by returning True. Without one,
    `train` can stand under `jax.jit` and `jax.vmap`.

        result = train(Config(env="CartPole-v1"), jax.random.key(0))
        result.metrics["episode_return"][-1]
    """
    chosen, plan = _prepare(config, devices)
    state = pool.start(chosen, plan, _checked(key))
    if not is_tracer(state):
        state, metrics = _run(chosen, plan, state, callback, progress)
        # Free of the training devices, the policy goes wherever its inputs are.
        return Result(state, jax.device_put(jax.device_get(state.policy)), metrics)
    if callback is not None:
        raise ConfigError("A callback cannot run under jax.jit or jax.vmap. Use callback=None.")
    generations = int(plan.generations)
    state, metrics = pool.advance(chosen, plan, state, generations, generations)
    steps = _steps(plan, 0, generations)
    steps = steps if steps[-1] < 2**31 else steps.astype(float)  # JAX's integers would wrap
    return Result(state, state.policy, metrics | {"steps": jnp.asarray(steps)})


def _prepare(config: Config, devices: Sequence[Any] | None) -> tuple[pool.Devices, Plan]:
    if type(config) not in METHODS:
        raise ConfigError(f"config={config!r} must be a Config, such as Config(env='CartPole-v1').")
    chosen = pool.choose(devices)
    return chosen, METHODS[type(config)].make_plan(config, len(chosen), pool.memory_each(chosen))


def _checked(key: Array) -> Array:
    if not isinstance(key, jax.Array | np.ndarray) or key.shape != _key_shape(key):
        raise ConfigError(
            f"key={key!r} must be one key, such as jax.random.key(0). For several, use jax.vmap."
        )
    return key


def _key_shape(key: Any) -> tuple[int, ...]:
    return () if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else (2,)


def _run(
    devices: pool.Devices, plan: Plan, state: State, callback: Callback | None, progress: bool
) -> tuple[State, Metrics]:
    generations, size = int(plan.generations), plan.steps_per_generation or 1
    chunks, done, count = [], 0, 1
    with tqdm(total=generations * size, unit="step", unit_scale=True, disable=not progress) as bar:
        while done < generations:
            began = time.perf_counter()
            state, table = pool.advance(devices, plan, state, count, _CHUNK_ROWS, True)
            chunk = {name: rows[:count].copy() for name, rows in jax.device_get(table).items()}
            chunks.append(chunk | {"steps": _steps(plan, done, count)})
            done += count
            bar.set_postfix({"return": f"{chunk['episode_return'][-1]:.4g}"}, refresh=False)
            bar.update(count * size)
            if callback is None:
                paced = int(count * _CHUNK_SECONDS / (time.perf_counter() - began))
                count = min(max(paced, 1), _CHUNK_ROWS, generations - done)
            elif _wants_stop(callback({name: rows[0] for name, rows in chunks[-1].items()})):
                break
    return state, {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _wants_stop(answer: Any) -> bool:
    """Only a boolean counts: a logger that returns its count of characters must not end a run."""
    return getattr(answer, "dtype", type(answer)) == bool and bool(answer)  # noqa: E721


def _steps(plan: Plan, done: int, count: int) -> np.ndarray:
    """Counted on the host, since long runs pass what an int32 holds."""
    return np.arange(done + 1, done + count + 1, dtype=np.int64) * (plan.steps_per_generation or 1)


@jax.jit
def _first_row(table: Metrics) -> Metrics:
    return jax.tree.map(lambda rows: rows[0], table)
