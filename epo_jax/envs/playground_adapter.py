"""MuJoCo Playground environments, without their wrappers, which drop the final observation."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from mujoco_playground import registry

from epo_jax.envs.protocol import Transition
from epo_jax.envs.spaces import Continuous, Observations, Part
from epo_jax.settings import ConfigError, suggest


class Playground(struct.PyTreeNode):
    actions: Continuous
    observations: Observations = struct.field(pytree_node=False)
    time_limit: int = struct.field(pytree_node=False)
    env: Any = struct.field(pytree_node=False)
    on_host = False

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        state = self.env.reset(jax.random.key_data(key))
        return (state, jnp.zeros((), jnp.int32)), state.obs

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Transition]:
        physics, time = state
        # Environments write into their state's dicts, so they get copies.
        physics = self.env.step(jax.tree.map(lambda x: x, physics), action)
        reward = jnp.asarray(physics.reward, jnp.float32)
        outcome = Transition(physics.obs, reward, physics.done > 0, time + 1 >= self.time_limit)
        return (physics, time + 1), outcome


def names() -> list[str]:
    return list(registry.ALL_ENVS)


@functools.cache  # environments compare by identity, so a new one would compile everything anew
def adapt(env: Any, kwargs: Mapping[str, Any]) -> Playground:
    """The adapter for an id, with `kwargs` as changes to its config, or for an instance."""
    with jax.ensure_compile_time_eval():
        env = _load(env, kwargs) if isinstance(env, str) else env
        actions = Continuous(jnp.float32(-1), jnp.float32(1), (env.action_size,))
    shapes = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs
    if isinstance(shapes, Mapping):
        # Beside "state" lies what a real robot could not sense.
        keys = ["state"] if "state" in shapes else list(shapes)
        parts = [Part((key,), shapes[key].shape) for key in keys]
    else:
        parts = [Part((), shapes.shape)]
    return Playground(actions, Observations(tuple(parts)), env._config.episode_length, env)


def _load(name: str, kwargs: Mapping[str, Any]) -> Any:
    if name not in registry.ALL_ENVS:
        raise ConfigError(f"env={name!r} is not in Playground. {suggest(name, names())}")
    try:
        return registry.load(name, config_overrides={"impl": "jax", **kwargs})
    except (KeyError, AttributeError, TypeError) as error:
        raise ConfigError(f"env_kwargs={kwargs} does not fit {name}: {error}") from error
