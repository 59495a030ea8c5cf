"""What the trainer needs of an environment."""

import contextlib
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs.spaces import Actions, Observations


class TimeStep(NamedTuple):
    observation: Any  # before any reset
    reward: Any
    terminated: Any
    truncated: Any


class Environment(Protocol):
    """One unbatched environment, as a pytree. The caller resets it when an episode ends."""

    @property
    def observations(self) -> Observations: ...

    @property
    def actions(self) -> Actions: ...

    @property
    def on_host(self) -> bool:
        """Whether episodes live outside the state, so that they cannot be copied or saved."""

    @property
    def time_limit(self) -> Any:
        """The most steps in an episode, which may be traced, or None if that is not known."""

    @property
    def traced(self) -> bool:
        """Whether the user's instance holds values of an outer `jax.jit` or `jax.vmap`."""

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        """The first state and observation. Where they are not `needed`, any will do."""

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        """The next state, after an action in the environment's own units."""

    def current(self) -> "Environment":
        """The same, with any edits that the user's instance has had since."""

    def description(self) -> dict[str, Any]:
        """Settings by name, for a run's folder to know it again. Its params are known already."""

    def session(self) -> contextlib.AbstractContextManager[None]:
        """A block whose episodes end with it."""

    def close(self, states: Any, after: Array) -> None:
        """The same inside a compiled program, for these states, once `after` is computed."""

    def typed(self, action: Any) -> Any:
        """An action in the types that the library's own `step` takes."""


class OnDevice:
    """What all environments that are pure JAX have in common."""

    on_host = False

    @property
    def traced(self) -> bool:
        return self.snapshot.traced  # type: ignore[attr-defined]

    def session(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self, states: Any, after: Array) -> None:
        pass

    def typed(self, action: Any) -> Any:
        return action


def one_step(env: Environment, key: Array | None = None) -> tuple[Any, Any]:
    """What a reset gives, and then a step with a random action."""
    reset_key, action_key, step_key = jax.random.split(jax.random.key(0) if key is None else key, 3)
    start = env.reset(reset_key)
    return start, env.step(step_key, start[0], env.actions.to_env(env.actions.sample(action_key)))
