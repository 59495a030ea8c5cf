"""What the trainer needs of an environment."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from epo_jax.envs.spaces import Actions, Observations


class Transition(NamedTuple):
    observation: Any  # before any reset
    reward: Array
    terminated: Array
    truncated: Array


class Environment(Protocol):
    """One unbatched environment, as a pytree. The caller resets it when an episode ends."""

    @property
    def observations(self) -> Observations: ...

    @property
    def actions(self) -> Actions: ...

    def reset(self, key: Array) -> tuple[Any, Any]:
        """The first state and observation."""

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Transition]:
        """The next state, after an action in the environment's own units."""
