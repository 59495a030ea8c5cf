"""`train`, `build` and `load`."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.algorithms import METHODS
from epo_jax.algorithms.common import AgentSettings, BasePlan
from epo_jax.algorithms.starting import fitted
from epo_jax.ops.randomness import checked_key
from epo_jax.policy import Policy
from epo_jax.run import checkpoints, hosts, loop, tracking
from epo_jax.run import devices as pool
from epo_jax.run.folder import CHECKPOINTS, Folder, read_record
from epo_jax.run.resuming import resumed, snapshot, under
from epo_jax.run.stored_config import from_json, is_code, to_json, without_code
from epo_jax.settings import ConfigError, is_tracer

Metrics = dict[str, Any]


class Result(struct.PyTreeNode):
    """A run so far. `metrics` has one row for each generation."""

    state: pool.State
    policy: Policy
    metrics: Metrics

    @property
    def best_policy(self) -> Policy:
        """The policy of the generation with the highest `episode_return`."""
        return self.state.best_policy


class Algorithm(NamedTuple):
    """`state = init(key)`, then `state, metrics = step(state)` for each generation."""

    init: Callable[[Array], pool.State]
    step: Callable[[pool.State], tuple[pool.State, Metrics]]


def build(config: AgentSettings, *, devices: Sequence[Any] | None = None) -> Algorithm:
    """The pure, compiled functions that `train` runs, for a loop of your own.

    init, step = build(Config(env="CartPole-v1"))
    state, metrics = step(init(jax.random.key(0)))
    """
    chosen = pool.choose(devices)
    plan = _plan(config, chosen)

    def step(state: pool.State) -> tuple[pool.State, Metrics]:
        state, table = pool.advance(chosen, plan, state, 1, loop.CHUNK_ROWS)
        return state, _first_row(table)

    return Algorithm(lambda key: pool.start(chosen, plan, checked_key(key)), step)


def train(
    config: AgentSettings,
    key: Array,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
    callback: loop.Callback | None = None,
    progress: bool = True,
    init: Policy | None = None,
    checkpoint_seconds: float = 60.0,
    track: Sequence[str] = (),
) -> Result:
    """Run a `Config` or an `ESConfig` on `devices`, by default all of them.

    With `run_dir` the run is saved every `checkpoint_seconds`, the same call resumes it, and
    `track` may list "tensorboard" and "wandb". `callback` gets each generation's metrics, and
    stops the run by returning True. Without those two, `train` can stand under `jax.jit` and
    `jax.vmap`. `init` is a policy to start from.

        result = train(Config(env="CartPole-v1"), jax.random.key(0))
        result.metrics["episode_return"][-1]
    """
    if init is not None and type(config) in METHODS:
        config = fitted(config, init)
    chosen = pool.choose(devices)
    plan, key = _plan(config, chosen), checked_key(key)
    tracking.check(track, run_dir)
    if not isinstance(checkpoint_seconds, numbers.Real) or not checkpoint_seconds >= 0:
        raise ConfigError(
            f"checkpoint_seconds={checkpoint_seconds!r} must be 0 or more, such as 60."
        )
    if is_tracer([plan, key, init, jnp.zeros(())]):  # under jit even a new constant is traced
        if callback is not None or run_dir is not None:
            raise ConfigError("Under jax.jit or jax.vmap, use callback=None and run_dir=None.")
        return _traced(chosen, plan, pool.start(chosen, plan, key, init))

    with contextlib.ExitStack() as stack:
        if run_dir is None:
            state, earlier, recording = pool.start(chosen, plan, key, init), None, None
        else:
            folder = Folder(run_dir, _identity(config, key, init))
            arrays = hosts.from_first(lambda: folder.open(stack))
            state, earlier = pool.start(chosen, plan, key, init), None
            if arrays is not None:
                state, earlier = resumed(plan, state, arrays), under(arrays, "metrics/")
            hosts.from_first(lambda: folder.begin(len(chosen), earlier))
            recording = _recording(folder, track, checkpoint_seconds, stack)
        state, metrics = loop.run(chosen, plan, state, earlier, callback, progress, recording)
    # Free of the training devices, the policy goes wherever its inputs are.
    return Result(state, jax.device_put(jax.device_get(state.policy)), metrics)


def load(run_dir: str | os.PathLike[str], env: Any = None) -> Result:
    """A run as of its last checkpoint. `env` is needed only if the run was given an instance.

    load("runs/cartpole").policy.act(obs)
    """
    folder = Path(run_dir).expanduser().resolve()
    record = read_record(folder)
    stored, settings = record["config"], without_code(record["config"])
    if env is None and is_code(stored["env"]):
        raise ConfigError(f"{folder} was trained on a {stored['env']['$python']}. Pass one as env.")
    if env is not None:
        settings |= {"env": env} | ({} if isinstance(env, str) else {"env_kwargs": None})
    cls: Any = next(cls for cls, method in METHODS.items() if method.name == record["algorithm"])
    plan = METHODS[cls].make_plan(from_json(cls, settings), record["devices"], math.inf)
    _, arrays = checkpoints.restore(folder / CHECKPOINTS) or (0, None)
    if arrays is None:
        raise ConfigError(f"{folder} has no checkpoint yet.")

    like = jax.eval_shape(METHODS[cls].init, plan.replace(devices=1), jax.random.PRNGKey(0))
    if is_code(stored["optimizer"]):  # its state's classes are unknown, so it stays named arrays
        like = _with_optimizer_states(like, arrays)
    state = checkpoints.from_arrays(under(arrays, "state/"), like)
    if jax.tree.map(np.shape, state.policy.params) != jax.tree.map(np.shape, like.policy.params):
        raise ConfigError(f"env={env!r} does not fit the networks in {folder}.")
    state = jax.device_put(state)
    return Result(state, state.policy, under(arrays, "metrics/"))


def _with_optimizer_states(state: pool.State, arrays: checkpoints.Arrays) -> pool.State:
    holder = "learner" if hasattr(state, "learner") else "members"
    stored = under(arrays, f"state/{holder}/optimizer_states/")
    return state.replace(**{holder: getattr(state, holder).replace(optimizer_states=stored)})


def _plan(config: AgentSettings, devices: pool.Devices) -> BasePlan:
    if type(config) not in METHODS:
        raise ConfigError(f"config={config!r} must be a Config, such as Config(env='CartPole-v1').")
    return METHODS[type(config)].make_plan(config, len(devices), pool.memory_each(devices))


def _traced(devices: pool.Devices, plan: BasePlan, state: pool.State) -> Result:
    generations = int(plan.generations)
    state, metrics = pool.advance(devices, plan, state, generations, generations)
    fits = generations * (plan.steps_per_generation or math.inf) < 2**31
    metrics = loop.with_steps(plan, metrics, jnp.int32(0), np.int32 if fits else np.float32)
    return Result(state, state.policy, metrics)


def _identity(config: AgentSettings, key: Array, init: Policy | None) -> dict[str, Any]:
    """All that decides a run."""
    return {
        "algorithm": METHODS[type(config)].name,
        "key": jax.random.key_data(key).tolist(),
        "init": init and checkpoints.digest(checkpoints.to_arrays(init)),
        "config": to_json(config),
    }


def _recording(
    folder: Folder, track: Sequence[str], seconds: float, stack: contextlib.ExitStack
) -> loop.Recording:
    writers: list[Callable[[Metrics], None]] = [folder.write]
    if hosts.is_first():
        writers += [tracking.start(name, folder.path, folder.identity, stack) for name in track]

    def write(metrics: Metrics) -> None:
        hosts.from_first(lambda: [writer(metrics) for writer in writers])

    def save(state: pool.State, metrics: Metrics) -> None:
        arrays = snapshot(state, metrics)
        hosts.from_first(lambda: folder.save(int(state.generation), arrays))

    return loop.Recording(write, save, seconds)


@jax.jit
def _first_row(table: Metrics) -> Metrics:
    return jax.tree.map(lambda rows: rows[0], table)
