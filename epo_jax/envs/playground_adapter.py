"""MuJoCo Playground environments, without their wrappers, which drop the final observation."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jax import Array
from mujoco_playground import registry

from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.envs.task import Task
from epo_jax.envs.wrappers import TimeLimit
from epo_jax.settings import ConfigError, suggest


class Playground:
    def __init__(self, env: Any) -> None:
        self.env, self.repeat = env, env._config.get("action_repeat", 1)
        if not isinstance(self.repeat, int) or self.repeat < 1:
            raise ConfigError(
                f"action_repeat={self.repeat!r} must be a whole number of at least 1."
            )
        self.action_space = spaces.Box(-1.0, 1.0, (env.action_size,))
        self.time_limit = math.ceil(env._config.episode_length / self.repeat)

    def reset(self, key: Array) -> tuple[Any, Any]:
        physics = self.env.reset(jax.random.key_data(key))
        return physics, _sensed(physics.obs)

    def step(self, key: Array, physics: Any, action: Array) -> tuple[Any, TimeStep]:
        """As in Playground's own wrapper, repeats add their rewards, and the last one can end."""

        def once(physics: Any, _: None = None) -> tuple[Any, Array]:
            # Environments write into their state's dicts, so they get copies.
            physics = self.env.step(jax.tree.map(lambda x: x, physics), action)
            return physics, jnp.asarray(physics.reward, jnp.float32)

        if self.repeat == 1:
            physics, rewards = once(physics)
        else:
            physics, rewards = jax.lax.scan(once, physics, length=self.repeat)
        return physics, TimeStep(_sensed(physics.obs), rewards.sum(), physics.done > 0)


def names() -> list[str]:
    return list(registry.ALL_ENVS)


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Task:
    """For an id, with `kwargs` as changes to its config, or for an instance."""
    if isinstance(env, str):
        return _stock(env, kwargs)
    return Task.of(_adapter, env, None, one_hot_all=True, editable=True)


def _adapter(env: Any, params: None) -> Environment:
    return TimeLimit(Playground(env))


def _sensed(observation: Any) -> Any:
    """Beside "state" lies what a real robot could not sense."""
    if isinstance(observation, Mapping) and "state" in observation:
        return {"state": observation["state"]}
    return observation


@functools.cache  # environments compare by identity, so a new one would compile everything anew
def _stock(name: str, kwargs: Mapping[str, Any]) -> Task:
    if name not in registry.ALL_ENVS:
        raise ConfigError(f"env={name!r} is not in Playground. {suggest(name, names())}")
    try:
        with jax.ensure_compile_time_eval():
            env = registry.load(name, config_overrides={"impl": "jax", **kwargs})
    except (KeyError, AttributeError, TypeError) as error:
        raise ConfigError(f"env_kwargs={kwargs} does not fit {name}: {error}") from error
    return Task.of(_adapter, env, None, one_hot_all=True, editable=False)
