"""gymnax environments, by id or instance."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment
from jax import Array

from epo_jax.envs.protocol import TimeStep
from epo_jax.envs.task import Task
from epo_jax.naming import stored
from epo_jax.settings import ConfigError, suggest

# Their pictures hold only 0 and 1. As bytes they are a quarter of the memory to fill and read.
_BINARY = ("gymnax.environments.minatar.", "gymnax.environments.bsuite.deep_sea")
# These show the time, and their limit is part of the task, but gymnax calls it a truncation.
_FINITE_HORIZON = tuple(
    f"gymnax.environments.{name}"
    for name in (
        "bsuite.discounting_chain", "misc.bernoulli_bandit", "misc.gaussian_bandit",
        "misc.meta_maze", "misc.point_robot",
    )
)  # fmt: skip


class Wrapped(struct.PyTreeNode):
    """The state of an environment with a `step` of its own, which resets as an episode ends."""

    inner: Any = stored("inner")
    observation: Any = stored("observation")  # the latest
    faithful: Array = stored("faithful")  # whether info["final_observation"] has kept in step


class Gymnax:
    """It counts its own steps, so `time_limit` only says how long an episode may last."""

    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.params = env, params
        self.time_limit = getattr(params, "max_steps_in_episode", None)

    @property
    def action_space(self) -> Any:
        return self.env.action_space(self.params)

    @property
    def observation_space(self) -> Any:
        return self.env.observation_space(self.params)

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, self.params)
        if has_own_step(self.env):
            state = Wrapped(state, _inexact(observation), jnp.array(True))
        return state, observation

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        env, params = self.env, self.params
        if has_own_step(env):
            state, step = self._own_step(key, state, action)
        elif type(env).step is environment.Environment.step:
            # The stock `step` adds only a reset, which the caller would throw away.
            observation, state, reward, terminated, info = env.step_env(key, state, action, params)
            step = TimeStep(observation, reward, terminated, env.is_truncated(state, params), info)
        else:
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            step = TimeStep(info["final_observation"], reward, terminated, truncated, info)
        if getattr(getattr(env, "step_env", None), "__module__", None) in _FINITE_HORIZON:
            step = step._replace(terminated=jnp.logical_or(step.terminated, step.truncated))
        return state, step

    def _own_step(self, key: Array, state: Wrapped, action: Any) -> tuple[Wrapped, TimeStep]:
        """The agent sees what `step` returns, but at an ending that is the next episode's start.

        gymnax's `final_observation` then serves if the wrapper keeps it in step. If not, it is in
        other units, and the observation before the ending stands in for it.
        """
        shown, inner, reward, terminated, truncated, info = self.env.step(
            key, state.inner, action, self.params
        )
        ended = jnp.logical_or(terminated, truncated).reshape(())
        final, last, faithful = info.get("final_observation"), state.observation, state.faithful
        if jax.tree.map(jnp.shape, final) == jax.tree.map(jnp.shape, shown):
            last = jax.tree.map(lambda a, b: jnp.where(faithful, a, b), final, last)
            same = jax.tree.leaves(jax.tree.map(jnp.array_equal, final, shown))
            faithful &= jnp.all(jnp.array(same))
        seen = jax.tree.map(lambda a, b: jnp.where(ended, a, b).astype(b.dtype), last, shown)
        state = Wrapped(inner, _inexact(seen), faithful)
        return state, TimeStep(seen, reward, terminated, truncated, info)


def names() -> list[str]:
    return list(gymnax.registered_envs)


def adapt(env: Any, kwargs: Mapping[str, Any], changes: Any, one_hot_all: bool) -> Task:
    """For an id or an instance. `kwargs` must be hashable, and `changes` are to its params."""
    instance = _make(env, kwargs) if isinstance(env, str) else env
    stock = isinstance(env, str) and _is_stock(instance)
    params = _params(instance.default_params, changes)
    _check_integers(params)
    task = Task.of(Gymnax, instance, params, one_hot_all=one_hot_all, editable=not stock)
    return task.replace(as_bytes=type(instance).__module__.startswith(_BINARY))


def _inexact(observation: Any) -> Any:
    """Some environments start with whole numbers, and go on with fractions."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), observation)


def _is_stock(env: Any) -> bool:
    return type(env).__module__.startswith("gymnax.environments.")


def has_own_step(env: Any) -> bool:
    step = getattr(env.step, "__module__", None) or ""
    return not (isinstance(env, environment.Environment) and step.startswith("gymnax."))


def _check_integers(params: Any) -> None:
    for path, value in jax.tree.leaves_with_path(params):
        if isinstance(value, int | np.integer) and abs(int(value)) >= 2**31:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ConfigError(
                f"env_params[{name!r}]={value} does not fit JAX's integers. At most "
                f"{2**31 - 1} would work."
            )


@functools.cache  # environments compare by identity, so a new one would compile everything anew
def _make(name: str, kwargs: Mapping[str, Any]) -> Any:
    if name not in gymnax.registered_envs:
        raise ConfigError(
            f"env={name!r} is not in gymnax. {suggest(name, names())} Other libraries' ids start "
            "with 'gymnasium:' or 'playground:'."
        )
    try:
        with jax.ensure_compile_time_eval():  # or the cache could keep an outer jit's tracers
            return gymnax.make(name, **kwargs)[0]
    except TypeError as error:
        raise ConfigError(
            f"env_kwargs={kwargs} does not fit {name}: {error}. Fields of its EnvParams go in "
            "env_params, and env_kwargs=None takes the constructor's defaults."
        ) from error


def _params(defaults: Any, changes: Any) -> Any:
    if changes is None:
        return defaults
    if isinstance(changes, type(defaults)):
        return changes
    if not isinstance(changes, Mapping):
        kind = f"{type(defaults).__module__}.{type(defaults).__name__}"
        raise ConfigError(f"env_params={changes!r} must be a {kind}, or a dict of its fields.")
    known = [field.name for field in dataclasses.fields(defaults)]
    for name in changes:
        if name not in known:
            raise ConfigError(f"env_params has the unknown key {name!r}. {suggest(name, known)}")
    typed = {name: _like(getattr(defaults, name), value, name) for name, value in changes.items()}
    return dataclasses.replace(defaults, **typed)


def _like(default: Any, value: Any, name: str) -> Any:
    """A value as a file or a flag spells it, in the type of the default."""
    if isinstance(value, str | None) and not isinstance(default, str | None):
        raise ConfigError(f"env_params[{name!r}]={value!r} is not a number. {default} would work.")
    if isinstance(value, Mapping) and dataclasses.is_dataclass(default):
        return _params(default, value)
    if isinstance(value, list) and isinstance(default, jax.Array | np.ndarray):
        return np.asarray(value)
    if isinstance(value, float) and type(default) is int and value.is_integer():
        return int(value)
    if type(value) is int and type(default) is float:
        return float(value)
    return value
