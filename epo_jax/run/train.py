"""`train`: setting a run up, new or resumed."""

import contextlib
import functools
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import AgentSettings
from epo_jax.algorithms.starting import infer_from_policy
from epo_jax.algorithms.trainer import AnyState, Trainer
from epo_jax.fingerprints import is_traced
from epo_jax.ops.randomness import checked_key
from epo_jax.run import devices as pool
from epo_jax.run import loop, resuming, tracking, user_code
from epo_jax.run.hosts import Hosts
from epo_jax.run.interrupts import GRACE_SECONDS, Signals, interruptibly, stoppable
from epo_jax.run.planning import check_kind, trainer_for
from epo_jax.settings import ConfigError, is_concrete, is_tracer
from epo_jax.store import identity
from epo_jax.store.arrays import under
from epo_jax.store.checkpoints import Checkpoint
from epo_jax.store.folder import Folder, refusal

Metrics = dict[str, Any]

_LATER = re.compile(
    "info/.*|episodes|episode_length|explained_variance|clip_fraction|gradient_norm/.*", re.S
)


class Result(struct.PyTreeNode):
    """A run so far. `metrics` has one row for each generation."""

    state: AnyState
    policy: Policy
    metrics: Metrics

    @property
    def best_policy(self) -> Policy:
        """`policy`, or an earlier one if the run has clearly done better before."""
        return self.state.best_policy

    def __repr__(self) -> str:
        steps, returns = (self.metrics[name] for name in ("steps", "episode_return"))
        if not is_concrete(steps, returns):
            return "Result(...)"
        *batch, generations = np.shape(steps)
        last = np.array2string(np.asarray(returns)[..., -1], precision=4, threshold=6, edgeitems=2)
        facts = [f"batch={tuple(batch)}"] * bool(batch) + [f"generations={generations}"]
        facts += [f"steps={int(np.max(steps))}", f"episode_return={' '.join(last.split())}"]
        return f"Result({', '.join(facts)})"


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
    """Run a config of any algorithm on `devices`, by default all of them.

    With `run_dir` the run is saved every `checkpoint_seconds`, the same call resumes it, and
    `track` may list "tensorboard" and "wandb". `callback` gets each generation's metrics, and the
    current policy if it has an argument `policy`. It stops the run by returning True. Without a
    folder or a callback, `train` can stand under `jax.jit` and `jax.vmap`. `init` is a policy to
    start from.

        result = train(Config(env="CartPole-v1"), jax.random.key(0))
        result.metrics["episode_return"][-1]
    """
    plan = plan_run(config, key, run_dir, Request(devices, init, checkpoint_seconds, track))
    if plan.traced:
        if callback is not None or run_dir is not None:
            raise ConfigError("Under jax.jit or jax.vmap, use callback=None and run_dir=None.")
        return _traced(plan.devices, plan.trainer, plan.key, init)

    with opened([plan]) as (run,):
        run.run(callback, progress)
    return result_of(run)


class Request(NamedTuple):
    """Those of `train`'s arguments that a sweep's runs share."""

    devices: Sequence[Any] | None
    init: Policy | None
    checkpoint_seconds: float
    track: Sequence[str]


class RunPlan(NamedTuple):
    written: AgentSettings
    config: AgentSettings  # with what its folder has chosen for each "auto"
    key: Array
    request: Request
    devices: pool.Devices
    hosts: Hosts
    folder: Folder | None
    trainer: Trainer
    traced: bool


def plan_run(
    config: AgentSettings, key: Array, run_dir: str | os.PathLike[str] | None, request: Request
) -> RunPlan:
    """Or raise a `ConfigError`. Nothing is compiled or written."""
    devices, init, seconds, track = request
    check_kind(config)
    if init is not None:
        config = infer_from_policy(config, init)
    chosen, key = pool.choose(devices), checked_key(key)
    tracking.check(track, run_dir)
    if not isinstance(seconds, numbers.Real) or not seconds >= 0:
        raise ConfigError(f"checkpoint_seconds={seconds!r} must be 0 or more, such as 60.")
    hosts, folder = Hosts(chosen), None if run_dir is None else Folder(run_dir)
    # Under jit even a new constant is traced.
    traced = is_tracer([config, key, init, jnp.zeros(())])
    written = config
    if folder and not traced:
        unresolved = identity.identify(config, config, key, init)
        stored = json.loads(hosts.from_first(lambda: json.dumps(folder.check(unresolved))))
        config = identity.as_stored(config, stored) if stored else config
    trainer = trainer_for(config, chosen)
    traced = traced or trainer.env.snapshot.traced or any(is_traced(x) for _, x in trainer.code)
    return RunPlan(written, config, key, request, chosen, hosts, folder, trainer, traced)


@contextlib.contextmanager
def opened(plans: list[RunPlan]) -> Iterator[list[loop.Loop]]:
    """Runs on the same devices, started or resumed. Within the block a signal stops them safely."""
    first = plans[0]
    grace = GRACE_SECONDS if first.hosts.count == 1 else None  # hosts can only stop together
    with stoppable(grace, bool(first.folder)) as signals, contextlib.ExitStack() as stack:
        loops = [_open(plan, signals, stack) for plan in plans]
        stack.callback(signals.cancel)  # first of all clean-up: trackers may take a while to flush
        yield loops


def _open(plan: RunPlan, signals: Signals, stack: contextlib.ExitStack) -> loop.Loop:
    """Start or resume it, and hold its folder until `stack` closes."""
    written, config, key, request, devices, hosts, folder, trainer, _ = plan
    stack.enter_context(trainer.env.session())
    checkpoint = recording = earlier = None
    if folder:
        code = interruptibly(lambda: user_code.fingerprints(trainer, isinstance(config.env, str)))
        asked = identity.identify(written, config.resolved(trainer.env), key, request.init)
        checkpoint = resuming.open_folder(hosts, folder, asked | {"code": code}, stack)
    state = interruptibly(lambda: pool.start(devices, trainer, key, request.init))
    if folder and checkpoint:
        names = pool.metric_names(devices, trainer, state, loop.CHUNK_ROWS)
        earlier = _with_later_metrics(checkpoint.metrics, names)
        _check_resumable(folder, trainer, checkpoint._replace(metrics=earlier), names)
        state = resuming.resumed(hosts, folder, trainer, state, checkpoint)
    if folder:
        with signals.shielded():
            hosts.from_first(lambda: folder.begin(len(devices), earlier))
        recording = _recording(hosts, folder, request.track, request.checkpoint_seconds, stack)
    return loop.Loop(devices, trainer, state, earlier, recording, signals)


def result_of(run: loop.Loop) -> Result:
    return Result(run.state, run.policy, run.metrics)


def _with_later_metrics(earlier: Metrics, names: list[str]) -> Metrics:
    """A run may have been stored without some metrics, which are then NaN so far."""
    unknown = np.full(len(earlier["steps"]), np.nan, np.float32)
    return {name: unknown for name in names if _LATER.fullmatch(name)} | earlier


def _check_resumable(
    folder: Folder, trainer: Trainer, checkpoint: Checkpoint, metric_names: list[str]
) -> None:
    """Refuse what only the checkpoint shows."""
    conflicts = [*resuming.changed_params(under(checkpoint.state, "policy/"), trainer.env)]
    earlier = checkpoint.metrics
    if (done := len(earlier["steps"])) > trainer.generations:
        name, least = ("total_steps", earlier["steps"][-1])
        if trainer.steps_per_generation is None:
            name, least = "generations", done
        conflicts.append(f"{name} is {least} there already")
    names = {"steps", *metric_names} - {"new_steps"}
    if names != earlier.keys():
        conflicts.append(f"its metrics differ in {', '.join(sorted(names ^ earlier.keys()))}")
    if conflicts:
        raise refusal(folder.path, conflicts)


def _traced(devices: pool.Devices, trainer: Trainer, key: Array, init: Policy | None) -> Result:
    generations, state = int(trainer.generations), pool.start(devices, trainer, key, init)
    if is_tracer(jnp.zeros(())):
        state, metrics = pool.advance(devices, trainer, state, generations, generations)
    else:
        state, metrics = loop.run_mapped(devices, trainer, state)
    trainer.env.close(trainer.env_states(state), after=state.generation)
    fits = generations * (trainer.steps_per_generation or math.inf) < 2**31
    metrics = loop.with_steps(trainer, metrics, jnp.int32(0), np.int32 if fits else np.float32)
    return Result(state, state.policy, metrics)


def _recording(
    hosts: Hosts, folder: Folder, track: Sequence[str], seconds: float, stack: contextlib.ExitStack
) -> loop.Recording:
    writers: list[Callable[[Metrics], None]] = [folder.write]
    if hosts.is_first:
        writers += [tracking.start(name, folder.path, folder.identity, stack) for name in track]

    def write(metrics: Metrics) -> None:
        hosts.from_first(lambda: [writer(metrics) for writer in writers])

    return loop.Recording(write, functools.partial(resuming.save, hosts, folder), seconds)
