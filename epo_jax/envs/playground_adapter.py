"""MuJoCo Playground environments, without their wrappers, which drop the final observation."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from mujoco_playground import registry

from epo_jax.envs.protocol import OnDevice, TimeStep, one_step
from epo_jax.envs.spaces import Continuous, Observations, Part
from epo_jax.fingerprints import Snapshot
from epo_jax.settings import ConfigError, suggest


class Playground(OnDevice, struct.PyTreeNode):
    actions: Continuous
    observations: Observations = struct.field(pytree_node=False)
    time_limit: int = struct.field(pytree_node=False)  # in actions
    action_repeat: int = struct.field(pytree_node=False)
    snapshot: Snapshot = struct.field(pytree_node=False)

    @property
    def env(self) -> Any:
        return self.snapshot.copy

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        state = self.env.reset(jax.random.key_data(key))
        return (state, jnp.zeros((), jnp.int32)), state.obs

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, TimeStep]:
        """As in Playground's own wrapper, repeats add their rewards, and the last one can end."""

        def once(physics: Any, _: None = None) -> tuple[Any, Array]:
            # Environments write into their state's dicts, so they get copies.
            physics = self.env.step(jax.tree.map(lambda x: x, physics), action)
            return physics, jnp.asarray(physics.reward, jnp.float32)

        physics, time = state
        if self.action_repeat == 1:
            physics, rewards = once(physics)
        else:
            physics, rewards = jax.lax.scan(once, physics, length=self.action_repeat)
        truncated = time + 1 >= self.time_limit
        return (physics, time + 1), TimeStep(
            physics.obs, rewards.sum(), physics.done > 0, truncated
        )

    def current(self) -> "Playground":
        return self if self.snapshot.digest is None else _adapter(self.snapshot.instance, False)

    def description(self) -> dict[str, Any]:
        return {"action_repeat": self.action_repeat}


def names() -> list[str]:
    return list(registry.ALL_ENVS)


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Playground:
    """The adapter for an id, with `kwargs` as changes to its config, or for an instance."""
    return _stock(env, kwargs) if isinstance(env, str) else _adapter(env, False)


@functools.cache  # environments compare by identity, so a new one would compile everything anew
def _stock(name: str, kwargs: Mapping[str, Any]) -> Playground:
    with jax.ensure_compile_time_eval():
        env = _load(name, kwargs)
    return _adapter(env, True)


def _adapter(env: Any, stock: bool) -> Playground:
    with jax.ensure_compile_time_eval():
        actions = Continuous(jnp.float32(-1), jnp.float32(1), (env.action_size,))
    shapes = jax.eval_shape(lambda key: env.reset(key), jax.random.PRNGKey(0)).obs
    if isinstance(shapes, Mapping):
        # Beside "state" lies what a real robot could not sense.
        keys = ["state"] if "state" in shapes else list(shapes)
        parts = [Part((key,), shapes[key].shape) for key in keys]
    else:
        parts = [Part((), shapes.shape)]
    repeat = env._config.get("action_repeat", 1)
    if not isinstance(repeat, int) or repeat < 1:
        raise ConfigError(f"action_repeat={repeat!r} must be a whole number of at least 1.")
    limit = math.ceil(env._config.episode_length / repeat)
    adapter = Playground(actions, Observations(tuple(parts)), limit, repeat, Snapshot.of(env, None))

    def play(copy: Any) -> Any:
        return one_step(adapter.replace(snapshot=Snapshot.of(copy, None)))

    return adapter if stock else adapter.replace(snapshot=Snapshot.of(env, play))


def _load(name: str, kwargs: Mapping[str, Any]) -> Any:
    if name not in registry.ALL_ENVS:
        raise ConfigError(f"env={name!r} is not in Playground. {suggest(name, names())}")
    try:
        return registry.load(name, config_overrides={"impl": "jax", **kwargs})
    except (KeyError, AttributeError, TypeError) as error:
        raise ConfigError(f"env_kwargs={kwargs} does not fit {name}: {error}") from error
