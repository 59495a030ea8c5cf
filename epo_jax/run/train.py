"""`train`, `build` and `load`."""

import contextlib
import json
import math
import numbers
import os
from collections.abc import Callable, Sequence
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
from epo_jax.run import checkpoints, identity, loop, resuming, tracking, user_code
from epo_jax.run import devices as pool
from epo_jax.run.checkpoints import to_arrays, under
from epo_jax.run.folder import CHECKPOINTS, Folder, local_path, read_record, refusal
from epo_jax.run.hosts import Hosts
from epo_jax.run.interrupts import GRACE_SECONDS, interruptibly, stoppable
from epo_jax.run.stored_config import from_json, is_code, without_code
from epo_jax.run.tables import Table
from epo_jax.settings import ConfigError, is_tracer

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
    plan, latest = _plan(config, chosen), [None]

    def step(state: pool.State) -> tuple[pool.State, Metrics]:
        if state.generation is not latest[0]:  # checking our own would make each step wait
            state = _checked(plan, state)
        state, table = pool.advance(chosen, plan, state, 1, loop.CHUNK_ROWS)
        latest[0] = None if is_tracer(state) else state.generation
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
    chosen, key = pool.choose(devices), checked_key(key)
    tracking.check(track, run_dir)
    if not isinstance(checkpoint_seconds, numbers.Real) or not checkpoint_seconds >= 0:
        raise ConfigError(
            f"checkpoint_seconds={checkpoint_seconds!r} must be 0 or more, such as 60."
        )
    if is_tracer([config, key, init, jnp.zeros(())]):  # under jit even a new constant is traced
        if callback is not None or run_dir is not None:
            raise ConfigError("Under jax.jit or jax.vmap, use callback=None and run_dir=None.")
        return _traced(chosen, _plan(config, chosen), key, init)

    hosts, folder = Hosts(chosen), None if run_dir is None else Folder(run_dir)
    grace = GRACE_SECONDS if hosts.count == 1 else None  # hosts can only stop together
    with (
        stoppable(grace, from_users=folder is not None) as signals,
        contextlib.ExitStack() as stack,
    ):
        if folder and (stored := json.loads(hosts.from_first(lambda: json.dumps(folder.stored())))):
            config = identity.as_stored(config, stored) if type(config) in METHODS else config
        plan = _plan(config, chosen)
        stack.enter_context(plan.env.session())
        arrays = recording = earlier = None
        if folder:
            code = interruptibly(lambda: user_code.fingerprints(plan, isinstance(config.env, str)))
            asked = identity.identify(config, key, init) | {"code": code}
            arrays = hosts.from_first(lambda: folder.open(asked, stack))
        state = interruptibly(lambda: pool.start(chosen, plan, key, init))
        if folder:
            if arrays is not None:
                earlier = under(arrays, "metrics/")
                _check_resumable(folder, chosen, plan, state, arrays)
                state = resuming.resumed(hosts, plan, state, arrays)
            with signals.shielded():
                hosts.from_first(lambda: folder.begin(len(chosen), earlier))
            recording = _recording(hosts, folder, track, checkpoint_seconds, stack)
        run = loop.Loop(chosen, plan, state, earlier, recording, signals)
        state, metrics = run.run(callback, progress)
        with signals.shielded():
            stack.close()  # trackers flush here
    # Free of the training devices, the policy goes wherever its inputs are.
    return Result(state, jax.device_put(jax.device_get(state.policy)), metrics)


def load(run_dir: str | os.PathLike[str], env: Any = None) -> Result:
    """A run as of its last checkpoint. `env` is needed only if the run was not given an id.

    load("runs/cartpole").policy.act(obs)
    """
    folder = local_path(run_dir)
    record = read_record(folder)
    stored, settings = record["config"], without_code(record["config"]) | identity.inherited(record)
    if env is None and is_code(stored["env"]):
        raise ConfigError(f"{folder} was trained on a {stored['env']['$python']}. Pass one as env.")
    if env is not None:
        settings |= {"env": env} | (
            {} if isinstance(env, str) or callable(env) else {"env_kwargs": None}
        )
    cls: Any = next(cls for cls, method in METHODS.items() if method.name == record["algorithm"])
    plan = METHODS[cls].make_plan(from_json(cls, settings), record["devices"], math.inf)
    _, arrays = checkpoints.restore(folder / CHECKPOINTS) or (0, None)
    if arrays is None:
        raise ConfigError(f"{folder} has no checkpoint yet.")

    like = jax.eval_shape(METHODS[cls].init, plan.replace(devices=1), jax.random.PRNGKey(0))
    if is_code(stored["optimizer"]):  # its state's classes are unknown, so it stays named arrays
        like = _with_optimizer_states(like, arrays)
    state = resuming.read_state(arrays, like, plan.env)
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
    plan = METHODS[type(config)].make_plan(config, len(devices), pool.memory_each(devices))
    config.check_env(plan.env)
    return user_code.with_digests(plan)


def _checked(plan: BasePlan, state: pool.State) -> pool.State:
    """A state from elsewhere, whose policy holds its own environment and some settings."""
    policy, config = state.policy, plan.config
    settings = {"observation_clip": config.observation_clip}
    if hasattr(config, "temperature"):
        settings["temperature"] = config.temperature
    if len({jax.tree.structure(env) for env in (policy.env, plan.env)}) > 1:
        conflicts = ["env is another one there, or has been edited since"]
    elif is_tracer([policy, plan]):  # nothing can be compared or raised, so the config's hold
        ours = {"env": plan.env, **settings}
        theirs = {name: getattr(policy, name) for name in ours}
        ours = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), ours, theirs)
        return state.replace(policy=policy.replace(**ours))
    else:
        conflicts = [*resuming.changed_params(to_arrays({"env": policy.env}), plan.env)]
        conflicts += [
            f"{name} is {getattr(policy, name)} there, not {value}"
            for name, value in settings.items()
            if getattr(policy, name) != value
        ]
    if conflicts:
        raise ConfigError(
            f"The state is from another config: {'; '.join(conflicts)}. train(config, key, "
            "init=state.policy) would carry its weights over."
        )
    return state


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
    state, metrics = pool.advance(devices, plan, state, generations, generations)
    plan.env.close(state.generation * 0 - 1 if state.slots is None else state.slots.env_state)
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


@jax.jit
def _first_row(table: Metrics) -> Metrics:
    return jax.tree.map(lambda rows: rows[0], table)
