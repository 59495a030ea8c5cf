"""What the trainer needs of an environment."""

from typing import Any, NamedTuple, Protocol

from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs.spaces import Actions, Observations


class Transition(NamedTuple):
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
    def time_limit(self) -> int | None:
        """The most steps in an episode, if that is known."""

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        """The first state and observation. Where they are not `needed`, any will do."""

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, Transition]:
        """The next state, after an action in the environment's own units."""
