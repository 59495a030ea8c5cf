"""gymnax environments, by id or instance."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs.declared import actions_of, observations_of
from epo_jax.envs.deferring import deferred
from epo_jax.envs.protocol import Transition
from epo_jax.envs.spaces import Actions, Observations
from epo_jax.settings import ConfigError, is_tracer, suggest

# gymnax imports these for its drawings alone, and they take a third of a warm start.
with deferred("seaborn", "matplotlib.pyplot"):
    import gymnax
    from gymnax.environments import environment

_BINARY = ("gymnax.environments.minatar.", "gymnax.environments.bsuite.deep_sea")


class Gymnax(struct.PyTreeNode):
    params: Any
    actions: Actions
    observations: Observations = struct.field(pytree_node=False)
    env: Any = struct.field(pytree_node=False)
    on_host = False

    @property
    def time_limit(self) -> int | None:
        limit = getattr(self.params, "max_steps_in_episode", None)
        return None if limit is None or is_tracer(limit) else int(limit)

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, self.params)
        return state, self._compact(observation)

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, Transition]:
        env, params = self.env, self.params
        if getattr(type(env), "step", None) is environment.Environment.step:
            # The stock `step` adds only a reset, which the caller would throw away.
            observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
            truncated = env.is_truncated(state, params)
        else:
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            observation = info["final_observation"]
        return state, Transition(
            self._compact(observation),
            jnp.asarray(reward, jnp.float32).reshape(()),
            jnp.asarray(terminated, bool).reshape(()),
            jnp.asarray(truncated, bool).reshape(()),
        )

    def _compact(self, observation: Any) -> Any:
        """Bytes for pictures that hold only 0 and 1: a quarter of the memory to fill and read."""
        binary = type(self.env).__module__.startswith(_BINARY)
        return observation.astype(jnp.uint8) if binary else observation


def names() -> list[str]:
    return list(gymnax.registered_envs)


def adapt(env: Any, kwargs: Mapping[str, Any], params: Any) -> Gymnax:
    """The adapter for an id or an instance. `kwargs` must be hashable."""
    if isinstance(env, str):
        env = _make(env, kwargs)
    params = _params(env.default_params, params)
    first, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0), params))
    with jax.ensure_compile_time_eval():  # under an outer jit, bounds must still be readable
        observations = observations_of(env.observation_space(params), first)
        return Gymnax(params, actions_of(env.action_space(params)), observations, env)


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


def _params(defaults: Any, given: Any) -> Any:
    if given is None:
        return defaults
    if isinstance(given, type(defaults)):
        return given
    if not isinstance(given, Mapping):
        kind = f"{type(defaults).__module__}.{type(defaults).__name__}"
        raise ConfigError(f"env_params={given!r} must be a {kind}, or a dict of its fields.")
    known = [field.name for field in dataclasses.fields(defaults)]
    for name in given:
        if name not in known:
            raise ConfigError(f"env_params has the unknown key {name!r}. {suggest(name, known)}")
    changes = {name: _like(getattr(defaults, name), value, name) for name, value in given.items()}
    return dataclasses.replace(defaults, **changes)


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
    return value
