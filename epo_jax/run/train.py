"""`train`: setting a run up, new or resumed."""

import contextlib
import json
import math
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import AgentSettings, BasePlan
from epo_jax.algorithms.starting import infer_from_policy
from epo_jax.fingerprints import is_traced
from epo_jax.ops.randomness import checked_key
from epo_jax.run import devices as pool
from epo_jax.run import identity, loop, resuming, tracking, user_code
from epo_jax.run.hosts import Hosts
from epo_jax.run.interrupts import GRACE_SECONDS, interruptibly, stoppable
from epo_jax.run.planning import check_kind, plan_for
from epo_jax.settings import ConfigError, is_tracer
from epo_jax.store.checkpoints import under
from epo_jax.store.folder import Folder, refusal
from epo_jax.store.tables import Table

Metrics = dict[str, Any]


class Result(struct.PyTreeNode):
    """A run so far. `metrics` has one row for each generation."""

    state: pool.State
    policy: Policy
    metrics: Metrics

    @property
    def best_policy(self) -> Policy:
        """`policy`, or an earlier one if the run has clearly done better before."""
        return self.state.best_policy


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
    check_kind(config)
    if init is not None:
        config = infer_from_policy(config, init)
    chosen, key = pool.choose(devices), checked_key(key)
    tracking.check(track, run_dir)
    if not isinstance(checkpoint_seconds, numbers.Real) or not checkpoint_seconds >= 0:
        raise ConfigError(
            f"checkpoint_seconds={checkpoint_seconds!r} must be 0 or more, such as 60."
        )
    hosts, folder = Hosts(chosen), None if run_dir is None else Folder(run_dir)
    # Under jit even a new constant is traced.
    traced = is_tracer([config, key, init, jnp.zeros(())])
    if folder and not traced:
        stored = json.loads(hosts.from_first(lambda: json.dumps(folder.stored())))
        config = identity.as_stored(config, stored) if stored else config
    plan = plan_for(config, chosen)
    if traced or plan.env.traced or any(map(is_traced, plan.code)):
        if callback is not None or run_dir is not None:
            raise ConfigError("Under jax.jit or jax.vmap, use callback=None and run_dir=None.")
        return _traced(chosen, plan, key, init)

    grace = GRACE_SECONDS if hosts.count == 1 else None  # hosts can only stop together
    with stoppable(grace, from_users=bool(folder)) as signals, contextlib.ExitStack() as stack:
        stack.enter_context(plan.env.session())
        arrays = recording = earlier = None
        if folder:
            code = interruptibly(lambda: user_code.fingerprints(plan, isinstance(config.env, str)))
            asked = identity.identify(config, key, init) | {"code": code}
            arrays = hosts.from_first(lambda: folder.open(asked, stack))
        state = interruptibly(lambda: pool.start(chosen, plan, key, init))
        if folder and arrays is not None:
            _check_resumable(folder, chosen, plan, state, arrays)
            state, earlier = resuming.resumed(hosts, plan, state, arrays), under(arrays, "metrics/")
        if folder:
            with signals.shielded():
                hosts.from_first(lambda: folder.begin(len(chosen), earlier))
            recording = _recording(hosts, folder, track, checkpoint_seconds, stack)
        run = loop.Loop(chosen, plan, state, earlier, recording, signals)
        stack.callback(signals.cancel)  # first of all clean-up: trackers may take a while to flush
        state, metrics = run.run(callback, progress)
    # Free of the training devices, the policy goes wherever its inputs are.
    return Result(state, jax.device_put(jax.device_get(state.policy)), metrics)


def _check_resumable(
    folder: Folder, devices: pool.Devices, plan: BasePlan, fresh: pool.State, arrays: Table
) -> None:
    """Refuse what only the checkpoint shows."""
    conflicts = [*resuming.changed_params(under(arrays, "state/policy/"), plan.env)]
    earlier = under(arrays, "metrics/")
    if (done := len(earlier["steps"])) > plan.generations:
        name, least = ("total_steps", earlier["steps"][-1])
        if plan.steps_per_generation is None:
            name, least = "generations", done
        conflicts.append(f"{name} is {least} there already")
    names = {"steps", *pool.metric_names(devices, plan, fresh, loop.CHUNK_ROWS)} - {"new_steps"}
    if names != earlier.keys():
        conflicts.append(f"its metrics differ in {', '.join(sorted(names ^ earlier.keys()))}")
    if conflicts:
        raise refusal(folder.path, conflicts)


def _traced(devices: pool.Devices, plan: BasePlan, key: Array, init: Policy | None) -> Result:
    generations, state = int(plan.generations), pool.start(devices, plan, key, init)
    if is_tracer(jnp.zeros(())):
        state, metrics = pool.advance(devices, plan, state, generations, generations)
    else:
        state, metrics = loop.run_mapped(devices, plan, state)
    plan.env.close(state.slots and state.slots.env_state, after=state.generation)
    fits = generations * (plan.steps_per_generation or math.inf) < 2**31
    metrics = loop.with_steps(plan, metrics, jnp.int32(0), np.int32 if fits else np.float32)
    return Result(state, state.policy, metrics)


def _recording(
    hosts: Hosts, folder: Folder, track: Sequence[str], seconds: float, stack: contextlib.ExitStack
) -> loop.Recording:
    writers: list[Callable[[Metrics], None]] = [folder.write]
    if hosts.is_first:
        writers += [tracking.start(name, folder.path, folder.record, stack) for name in track]

    def write(metrics: Metrics) -> None:
        hosts.from_first(lambda: [writer(metrics) for writer in writers])

    def save(state: pool.State, metrics: Metrics) -> None:
        arrays = resuming.snapshot(hosts, state, metrics)
        hosts.from_first(lambda: folder.save(int(state.generation), arrays))

    return loop.Recording(write, save, seconds)
