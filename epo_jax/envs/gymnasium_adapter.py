"""Gymnasium environments. The compiled program calls out to the host for each batch of steps."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from gymnasium.wrappers import FrameStackObservation
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs import gymnasium_copies, gymnasium_vectors, imported
from epo_jax.envs.declared import Reading, actions_of
from epo_jax.envs.gymnasium_host import ClosedError, Examples, Host, Maker
from epo_jax.envs.gymnasium_processes import Processes
from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.envs.task import Task, one_step
from epo_jax.envs.wrapping import Wrapper, innermost
from epo_jax.fingerprints import digest
from epo_jax.settings import ConfigError, suggest

_hosts: dict[tuple[Any, ...], tuple[Host, Any]] = {}  # a new host would compile everything anew


@dataclasses.dataclass(frozen=True, eq=False)
class Gymnasium:
    """It counts its own steps, so `time_limit` only says how long an episode may last."""

    host: Host
    observation_space: Any
    action_space: Any
    time_limit: int | None
    stacks_frames: bool
    needed: ArrayLike = True  # whether `reset` must start an episode

    def with_params(self, params: Any) -> Self:
        raise ConfigError(
            "Randomize cannot reach a Gymnasium environment. A gymnasium.Wrapper that draws the "
            "parameters in its reset would work."
        )

    def reset(self, key: Array) -> tuple[Any, Any]:
        seed = jax.random.bits(key, dtype=jnp.uint32)
        return self._call("reset", seed, jnp.asarray(self.needed))

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        return self._call("step", state, action)

    def _call(self, method: str, *arguments: Any) -> Any:
        """The host's `method`. Under `jax.vmap`, one call serves the whole batch."""
        host = self.host

        def batched(*arguments: Any) -> Any:
            batch = arguments[0].shape  # the first argument is a scalar
            rows = jax.tree.map(
                lambda x: np.array(x).reshape(-1, *x.shape[len(batch) :]), arguments
            )
            try:
                results = host.call(method, rows)
            except Exception as error:
                host.error = None if isinstance(error, ClosedError) else error
                raise
            return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)

        shapes = host.outputs(method)
        return jax.pure_callback(batched, shapes, *arguments, vmap_method="broadcast_all")


class HostTask(Task):
    """A task whose episodes are live objects on the host, which must be started and closed."""

    @property
    def host(self) -> Host:
        return self.snapshot.instance.host

    @property
    def on_host(self) -> bool:
        return True

    def inside(self, wrapper: Wrapper) -> Self:
        task = super().inside(wrapper)
        return task.known_as((self.snapshot.identity, digest(one_step, task)))

    def known_as(self, identity: Any) -> Self:
        """So that the next call compiles nothing."""
        return self.replace(snapshot=dataclasses.replace(self.snapshot, identity=identity))

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Array]:
        env = self.adapter(dataclasses.replace(self.snapshot.instance, needed=needed), None)
        state, observation = env.reset(key)
        return state, self.observations.features(observation)

    def filming(self, frames: list[np.ndarray]) -> Self:
        """The same, with environments that add a picture to `frames` before each step."""
        make: Any = functools.partial(_Filming, _with_pixels(self.host.makers[0]), frames)
        host = Host([make], self.host.examples)
        env = dataclasses.replace(self.snapshot.instance, host=host)
        snapshot = dataclasses.replace(self.snapshot, instance=env, copy=env, identity=host)
        return self.replace(snapshot=snapshot)

    def current(self) -> Self:
        _check_source(self.host.makers[0])
        self.host.close_idle()
        return self

    def session(self) -> contextlib.AbstractContextManager[None]:
        return self.host.session()

    def close(self, states: Any, after: Array) -> None:
        def close(tickets: np.ndarray | None, _: np.ndarray) -> None:
            self.host.release(() if tickets is None else tickets)
            self.host.close_idle()

        jax.debug.callback(close, innermost(self.environment, states)[1], after)

    @property
    def host_types(self) -> list[str]:
        return [x.dtype.name for x in jax.tree.leaves(self.host.examples.action)]

    def description(self) -> dict[str, Any]:
        return super().description() | gymnasium_copies.settings(self.host.makers[0])


class _Filming(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env, frames: list[np.ndarray]) -> None:
        super().__init__(env)
        self.frames = frames

    def step(self, action: Any) -> Any:
        self.frames.append(np.array(self.env.render()))
        return self.env.step(action)


def names() -> list[str]:
    return list(gymnasium.registry)


def adapt(env: Any, kwargs: Mapping[str, Any], reading: Reading, processes: int | None) -> Task:
    """For an id, a factory, a vector, or an instance, which is copied whenever one is needed."""
    makers = _makers(env, kwargs)
    if processes is None and isinstance(getattr(env, "unwrapped", None), AsyncVectorEnv):
        processes = min(env.num_envs, os.cpu_count() or 1)
    try:
        sample = makers[0]()
    except (TypeError, gymnasium.error.DependencyNotInstalled) as error:
        raise ConfigError(f"env={env!r} with env_kwargs={kwargs} cannot start: {error}") from error
    if callable(env):
        _check_factory(env, sample, makers[0]())
    with contextlib.closing(sample):
        spaces = sample.observation_space, sample.action_space
        source = makers[0].args[0] if isinstance(env, str) else env  # an id may be registered anew
        known_as = id(source), kwargs, repr(spaces), processes
        if known_as not in _hosts:  # which also keeps `source`, and so its id, from being reused
            _hosts[known_as] = _new_host(makers, sample, processes or 1), source
        host, limit = _hosts[known_as][0], sample.spec.max_episode_steps if sample.spec else None
        stacks = any(isinstance(x, FrameStackObservation) for x in gymnasium_copies.layers(sample))
    host.close_idle()  # they are from before any edit
    adapted = Gymnasium(host, *spaces, limit, stacks)
    return HostTask.of(_as_it_is, adapted, None, reading, editable=False).known_as((host, limit))


def _makers(env: Any, kwargs: Mapping[str, Any]) -> list[Maker]:
    if isinstance(env, VectorEnv):
        return gymnasium_vectors.makers_of(env)
    if isinstance(env, gymnasium.Env):
        gymnasium_copies.check_copies(env)
        return [functools.partial(copy.deepcopy, env)]
    if not isinstance(env, str):
        return [functools.partial(env, **kwargs)]
    module, _, name = env.rpartition(":")
    if module:
        imported.module(module)  # which registers its environments
    if name not in gymnasium.registry:
        raise ConfigError(f"env={env!r} is not in Gymnasium. {suggest(name, names())}")
    return [functools.partial(gymnasium.make, gymnasium.registry[name], **kwargs)]


def _new_host(makers: list[Maker], sample: gymnasium.Env, processes: int) -> Host:
    with jax.ensure_compile_time_eval():
        actions_of(sample.action_space)  # which refuses those that could not be sampled below
    spaces = sample.observation_space, sample.action_space
    observation, action = (jax.tree.map(np.zeros_like, copy.deepcopy(x).sample()) for x in spaces)
    examples = Examples(makers[0], observation, action)
    return Host(makers, examples) if processes == 1 else Processes(makers, examples, processes)


def _with_pixels(make: Maker) -> gymnasium.Env:
    """A new environment whose `render` returns pixels."""
    env = make()
    if env.render_mode == "rgb_array":
        return env
    env.close()
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise ValueError("This environment was not made with render_mode='rgb_array'.")
    if make.func is gymnasium.make:
        return make(render_mode="rgb_array")
    # Most read the mode when they draw. Making a new one from the spec would lose any edits.
    env = make()
    env.unwrapped.render_mode = "rgb_array"
    return env


def _as_it_is(env: Gymnasium, params: None) -> Environment:
    return env


def _check_source(make: Any) -> None:
    if make.func is copy.deepcopy:
        gymnasium_copies.check_copies(*make.args)


def _check_factory(factory: Any, first: gymnasium.Env, second: gymnasium.Env) -> None:
    if first.unwrapped is second.unwrapped:
        raise ConfigError(
            f"env={factory!r} returns the same environment each time. A new one would work."
        )
    second.close()
