"""The hooks through which an add-on joins a generation. Each does nothing until overridden."""

from typing import Any, ClassVar, NamedTuple

from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.data.rollout import RolloutState, Trajectory
from epo_jax.envs import Environment
from epo_jax.settings import NonNegative, Settings


class AddOnState(NamedTuple):
    """An add-on's state, alike on all devices."""

    params: Any = None  # learnt by an optimiser of their own
    kept: Any = None


class AddOnOutput(NamedTuple):
    """What an add-on makes of a window."""

    own: AddOnState
    carried: Any = None  # for the next window, as [environments, genes, ...]
    bonus: Array | None = None  # added to the reward for learning, but not for fitness
    notes: Any = None  # for its loss, as [time, environments, genes, ...]


class AddOn(Settings):
    restarts: ClassVar[bool] = False
    """Whether it starts afresh, with its optimiser, after every selection."""

    def check(self, env: Environment, latents: bool) -> None:
        """Raise a `ConfigError` if it cannot work here. `latents`: whether there are genes."""

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        """About how many weights it has, and numbers for each step. `width` is the actor's."""
        return 0, 0

    def start(self, key: Array, policy: Policy, slots: RolloutState) -> tuple[AddOnState, Any]:
        """Its first state, and what it first carries for each slot."""
        return AddOnState(), None

    def read(
        self,
        own: AddOnState,
        carried: Any,
        policy: Policy,
        window: Trajectory,
        key: Array,
        axis: str | None,
    ) -> AddOnOutput:
        """Look at a new window, before advantages are estimated."""
        return AddOnOutput(own, carried)

    def change(self, policy: Policy, observations: Array, key: Array) -> Array:
        """A minibatch's observations, as the actor and critic should learn from them."""
        return observations

    def losses(
        self,
        own: AddOnState,
        policy: Policy,
        steps: Trajectory,
        notes: Any,
        hidden: Array,
        axis: str | None,
    ) -> dict[str, Array]:
        """Terms to add to a minibatch's loss, by metric name. `hidden` is the actor's."""
        return {}

    def disturb(self, weights: Any, generation: Array, key: Array) -> Any:
        """One network's weights at the end of a generation."""
        return weights

    def finish(self, own: AddOnState, policy: Policy) -> AddOnState:
        """Its state at the end of a generation."""
        return own


class Learning(AddOn):
    """An add-on with parameters."""

    clipped: ClassVar[bool] = True
    """Whether `max_grad_norm` bounds its gradient."""

    learning_rate: NonNegative = 3e-4
    """The step size of its own optimiser."""
    weight_decay: NonNegative = 0.01
    """The weight decay of its own optimiser."""
