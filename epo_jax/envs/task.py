"""An environment as a run holds it: a pytree, with its spaces read."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs.actions import Actions
from epo_jax.envs.declared import Reading, spaces_of
from epo_jax.envs.info import scalars
from epo_jax.envs.observations import Observations
from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.envs.wrapping import SteadyTypes, Wrapper
from epo_jax.fingerprints import Snapshot, fresh_copy
from epo_jax.naming import static, stored
from epo_jax.settings import ConfigError, is_tracer

Adapter = Callable[[Any, Any], Environment]
"""From a library's instance and its params, to the protocol."""


class Task(struct.PyTreeNode):
    """Its `reset` and `step` give observations as features, and take the networks' actions."""

    params: Any = stored("params")  # gymnax's `EnvParams`. As leaves they can be swept
    actions: Actions = stored("actions")
    observations: Observations = static()
    adapter: Adapter = static()
    snapshot: Snapshot = static()
    reading: Reading = static()
    as_bytes: bool = static(default=False)  # whether observations hold only 0 and 1

    @classmethod
    def of(
        cls, adapter: Adapter, instance: Any, params: Any, reading: Reading, *, editable: bool
    ) -> Self:
        """An `editable` instance is the user's, and is known by what it computes."""
        env = adapter(fresh_copy(instance) if editable else instance, params)
        _, example = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
        with jax.ensure_compile_time_eval():  # under an outer jit, bounds must still be readable
            observations, actions = spaces_of(env, example, reading)
        task = cls(params, actions, observations, adapter, Snapshot.of(instance, None), reading)
        return task._with_new_snapshot() if editable else task

    def inside(self, wrapper: Wrapper) -> Self:
        """With `wrapper` around it, in place of what that was given."""
        adapter, instance = _Wrapped(self.adapter, wrapper), self.snapshot.instance
        task = self.of(adapter, instance, self.params, self.reading, editable=not self.on_host)
        return task.replace(as_bytes=self.as_bytes)

    @property
    def unwrapped(self) -> Self:
        """Without the user's wrappers."""
        if not isinstance(self.adapter, _Wrapped):
            return self
        inner = self.adapter.adapter
        return self.of(
            inner, self.snapshot.copy, self.params, self.reading, editable=False
        ).unwrapped

    @property
    def environment(self) -> Environment:
        return self.adapter(self.snapshot.copy, self.params)

    @property
    def time_limit(self) -> Any:
        """The most steps in an episode, which may be traced, or None if that is not known."""
        return getattr(self.environment, "time_limit", None)

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Array]:
        """The first state and features. Where they are not `needed`, any will do."""
        state, observation = self.environment.reset(key)
        return state, self._features(observation)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, TimeStep]:
        state, step = self.environment.step(key, state, self.actions.to_env(action))
        return state, TimeStep(
            self._features(step.observation),
            jnp.asarray(step.reward, jnp.float32).reshape(()),
            jnp.asarray(step.terminated, bool).reshape(()),
            jnp.asarray(step.truncated, bool).reshape(()),
            scalars(step.info),
        )

    def current(self) -> Self:
        """The same, with any edits that the user's instance has had since."""
        return self if self.snapshot.digest is None else self._with_new_snapshot()

    def description(self) -> dict[str, Any]:
        """Settings by name, for a run's folder to know it again. `params` are known already."""
        return {"time limit": self.time_limit} if self.params is None else {}

    # The rest does nothing for an environment that is pure JAX. See `HostTask`.

    @property
    def on_host(self) -> bool:
        """Whether episodes live outside the state, so that they cannot be copied or saved."""
        return False

    def session(self) -> contextlib.AbstractContextManager[None]:
        """A block whose episodes end with it."""
        return contextlib.nullcontext()

    def close(self, states: Any, after: Array) -> None:
        """The same inside a compiled program, for these states, once `after` is computed."""

    @property
    def host_types(self) -> list[str] | None:
        """The NumPy types of an action's arrays, if the library does not take JAX's."""
        return None

    def typed(self, action: Any) -> Any:
        """An action in the types that the library's own `step` takes."""
        if self.host_types is None or is_tracer(action):
            return action
        arrays, structure = jax.tree.flatten(action)
        pairs = zip(arrays, self.host_types, strict=True)
        return jax.tree.unflatten(structure, [np.array(x, dtype)[()] for x, dtype in pairs])

    def _features(self, observation: Any) -> Array:
        features = self.observations.features(observation)
        return features.astype(jnp.uint8) if self.as_bytes else features

    def _with_new_snapshot(self) -> Self:
        def play(copy: Any, task: Task) -> Any:
            return one_step(task.replace(snapshot=Snapshot.of(copy, None)))

        return self.replace(snapshot=Snapshot.of(self.snapshot.instance, play, self))


class Spaces(Task):
    """What a saved policy knows of its task: enough to act, but not to play."""

    types: tuple[str, ...] | None = static(default=None)

    @classmethod
    def alone(
        cls, observations: Observations, actions: Actions, reading: Reading, types: list[str] | None
    ) -> Self:
        fixed = observations, _absent, Snapshot.of(None, None), reading
        return cls(None, actions, *fixed, types=None if types is None else tuple(types))

    @property
    def host_types(self) -> list[str] | None:
        return None if self.types is None else list(self.types)


def _absent(instance: None, params: None) -> Environment:
    raise ConfigError("A saved policy has no environment. load_policy(path, env=...) gives it one.")


@dataclasses.dataclass(frozen=True)
class _Wrapped:
    """An adapter, and then a wrapper."""

    adapter: Adapter
    wrapper: Wrapper

    def __call__(self, instance: Any, params: Any) -> Environment:
        return SteadyTypes(self.wrapper.around(self.adapter(instance, params)))


def one_step(task: Task, key: Array | None = None) -> tuple[Any, Any]:
    """What a reset gives, and then a step with a random action."""
    reset_key, action_key, step_key = jax.random.split(jax.random.key(0) if key is None else key, 3)
    start = task.reset(reset_key)
    return start, task.step(step_key, start[0], task.actions.sample(action_key))
