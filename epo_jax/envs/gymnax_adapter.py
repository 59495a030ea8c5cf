"""gymnax environments, by id or instance."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from epo_jax.envs.protocol import Transition
from epo_jax.envs.spaces import Actions, Continuous, Discrete, Observations, Part
from epo_jax.settings import ConfigError, suggest


class Gymnax(struct.PyTreeNode):
    params: Any
    actions: Actions
    observations: Observations = struct.field(pytree_node=False)
    env: Any = struct.field(pytree_node=False)

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Transition]:
        env, params = self.env, self.params
        if getattr(type(env), "step", None) is environment.Environment.step:
            # The stock `step` adds only a reset, which the caller would throw away.
            observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
            truncated = env.is_truncated(state, params)
        else:
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            observation = info["final_observation"]
        return state, Transition(
            observation,
            jnp.asarray(reward, jnp.float32).reshape(()),
            jnp.asarray(terminated, bool).reshape(()),
            jnp.asarray(truncated, bool).reshape(()),
        )


def adapt(env: Any, kwargs: Mapping[str, Any], params: Any) -> Gymnax:
    """The adapter for an id or an instance. `kwargs` must be hashable."""
    if isinstance(env, str):
        env = _make(env, kwargs)
    elif isinstance(env, type) or not hasattr(env, "default_params"):
        raise ConfigError(
            f"env={env!r} must be a gymnax id or an instance, such as 'CartPole-v1' or "
            "gymnax.make('CartPole-v1')[0]."
        )
    elif kwargs:
        raise ConfigError(f"env_kwargs={kwargs} cannot change an instance. Use env_kwargs=None.")
    params = _params(env.default_params, params)
    first, _ = jax.eval_shape(lambda: env.reset(jax.random.key(0), params))
    with jax.ensure_compile_time_eval():  # under an outer jit, bounds must still be readable
        observations = Observations(tuple(_parts(env.observation_space(params), first, ())))
        return Gymnax(params, _actions(env.action_space(params)), observations, env)


@functools.cache  # environments compare by identity, so a new one would compile everything anew
def _make(name: str, kwargs: Mapping[str, Any]) -> Any:
    if name not in gymnax.registered_envs:
        raise ConfigError(f"env={name!r} is unknown. {suggest(name, gymnax.registered_envs)}")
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
    for name, value in given.items():
        if name not in known:
            raise ConfigError(f"env_params has the unknown key {name!r}. {suggest(name, known)}")
        default = getattr(defaults, name)
        if isinstance(value, str) and not isinstance(default, str):
            raise ConfigError(f"env_params[{name!r}]={value!r} is text. {default} would work.")
    return dataclasses.replace(defaults, **given)


def _parts(space: Any, example: Any, path: tuple[Any, ...]) -> Iterator[Part]:
    """Shapes come from a real observation, since declared ones are not always right."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.spaces if isinstance(space, spaces.Dict) else range(len(space.spaces))
        for key in keys:
            yield from _parts(space.spaces[key], example[key], (*path, key))
    elif isinstance(example, jax.ShapeDtypeStruct):
        yield Part(
            path, example.shape, int(space.n) if isinstance(space, spaces.Discrete) else None
        )
    else:
        raise ConfigError(
            f"env gives a {type(example).__name__} where its observation_space has a "
            f"{type(space).__name__}. A Dict or Tuple space that matches it would work."
        )


def _actions(space: Any) -> Actions:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        shape = tuple(map(int, np.atleast_1d(space.shape)))
        low, high = (jnp.asarray(bound, jnp.float32) for bound in (space.low, space.high))
        return Continuous(low, high, shape)
    raise ConfigError(f"env has the action space {space!r}. A Discrete or a float Box would work.")
