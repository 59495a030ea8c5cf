"""MuJoCo Playground's environments, by id or instance."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from mujoco.mjx.warp.types import DATA_NON_VMAP
from mujoco_playground import registry

from epo_jax.envs.declared import Reading
from epo_jax.envs.physics import Physics
from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.envs.task import Task
from epo_jax.envs.wrapping import TimeLimit
from epo_jax.settings import ConfigError, suggest


class Playground(Physics):
    model_attribute = "_mjx_model"

    def __init__(self, env: Any) -> None:
        super().__init__(env, env._config.episode_length, env._config.get("action_repeat", 1))

    @property
    def mj_model(self) -> Any:
        return self.env.mj_model

    def pose(self, physics: Any) -> tuple[Array, Array]:
        """Each geom's position and rotation, for films."""
        return physics.data.geom_xpos, physics.data.geom_xmat.reshape(-1, 3, 3)


class Warp(Playground):
    """Warp keeps the contacts of all environments in buffers that have no batch axis.

    Every step fills them anew. So a state goes without them, as a list of its other arrays.
    """

    def reset(self, key: Array) -> tuple[Any, Any]:
        physics, observation = super().reset(key)
        return _batched_arrays(physics), observation

    def step(self, key: Array, arrays: Any, action: Array) -> tuple[Any, TimeStep]:
        physics, step = super().step(key, self._whole(arrays), action)
        return _batched_arrays(physics), step

    def pose(self, arrays: Any) -> tuple[Array, Array]:
        return super().pose(self._whole(arrays))

    def _whole(self, arrays: Any) -> Any:
        kept = iter(arrays)
        return jax.tree.map_with_path(
            lambda path, x: jnp.zeros(x.shape, x.dtype) if _is_buffer(path) else next(kept),
            _shapes(self.env.reset),
        )


class StateAlone(TimeLimit):
    """Without roles, the actor would read what a real robot could not sense."""

    def reset(self, key: Array) -> tuple[Any, Any]:
        state, observation = super().reset(key)
        return state, _sensed(observation)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, TimeStep]:
        state, step = super().step(key, state, action)
        return state, step._replace(observation=_sensed(step.observation))


def names() -> list[str]:
    return list(registry.ALL_ENVS)


def adapt(env: Any, kwargs: Mapping[str, Any], reading: Reading) -> Task:
    """For an id, with `kwargs` as changes to its config, or for an instance."""
    if isinstance(env, str):
        return _stock(env, kwargs, reading)
    return _task(env, reading, editable=True)


def _task(env: Any, reading: Reading, editable: bool) -> Task:
    adapter = _adapter if reading.roles else _adapter_without_roles
    return Task.of(adapter, env, None, reading, editable=editable)


def _adapter(env: Any, params: None) -> Environment:
    return TimeLimit(_physics(env))


def _adapter_without_roles(env: Any, params: None) -> Environment:
    return StateAlone(_physics(env))


def _physics(env: Any) -> Playground:
    return Warp(env) if env.mjx_model.impl.value == "warp" else Playground(env)


def _sensed(observation: Any) -> Any:
    if isinstance(observation, Mapping) and "state" in observation:
        return {"state": observation["state"]}
    return observation


def _shapes(reset: Any) -> Any:
    return jax.eval_shape(reset, jax.ShapeDtypeStruct((2,), jnp.uint32))


def _is_buffer(path: tuple[Any, ...]) -> bool:
    return getattr(path[-1], "name", None) in DATA_NON_VMAP


def _batched_arrays(physics: Any) -> list[Array]:
    return [x for path, x in jax.tree.leaves_with_path(physics) if not _is_buffer(path)]


@functools.cache  # environments compare by identity, so a new one would compile everything anew
def _stock(name: str, kwargs: Mapping[str, Any], reading: Reading) -> Task:
    if name not in registry.ALL_ENVS:
        raise ConfigError(f"env={name!r} is not in Playground. {suggest(name, names())}")
    try:
        with jax.ensure_compile_time_eval():
            env = registry.load(name, config_overrides={"impl": "jax", **kwargs})
    except (KeyError, AttributeError, TypeError) as error:
        raise ConfigError(f"env_kwargs={kwargs} does not fit {name}: {error}") from error
    return _task(env, reading, editable=False)
