"""What the host knows of an algorithm."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.envs import Task
from epo_jax.naming import static, stored
from epo_jax.ops.trees import where

DEVICE_AXIS = "devices"

Metrics = dict[str, Array]
Calls = dict[str, Callable[[], Any]]


class Record(struct.PyTreeNode):
    """The policy whose return has had the highest lower bound."""

    policy: Policy = stored("policy")
    episode_return: Array = stored("episode_return")
    lower_bound: Array = stored("lower_bound")
    stands: Array = stored("stands")  # whether the run has since done clearly worse

    @classmethod
    def none(cls, policy: Policy) -> "Record":
        return cls(policy, jnp.float32(-jnp.inf), jnp.float32(-jnp.inf), jnp.array(False))


class State[Shared, PerDevice](struct.PyTreeNode):
    """All of a run. Every device has the same copy, apart from `per_device`."""

    key: Array = stored("key")  # the run's, as raw data; a generation folds its index into it
    generation: Array = stored("generation")  # how many are done
    policy: Policy = stored("policy")
    record: Record = stored("record")
    shared: Shared = stored("shared")
    # Each array starts with an axis of environments, and outside `Trainer` with one of devices.
    per_device: PerDevice = stored("device")

    @property
    def best_policy(self) -> Policy:
        """`policy`, or the record's if that is clearly better."""
        return _where(self.record.stands, self.record.policy, self.policy)

    @property
    def best_return(self) -> Array:
        return self.record.episode_return

    def __repr__(self) -> str:
        return f"State(generation={self.generation}, policy={self.policy!r})"


AnyState = State[Any, Any]

_where = jax.jit(where)


class Trainer(struct.PyTreeNode, abc.ABC):
    """A config fitted to an environment and to devices, with what one device does with it.

    It is a pytree, so runs that differ in floats alone share a compiled program.
    """

    name: ClassVar[str]  # in a run's folder

    config: Any
    env: Task
    generations: Array
    devices: int = static()
    # Digests of `user_calls`: functions compare by identity, which hides their edits.
    code: tuple[tuple[str, str], ...] = static()

    @classmethod
    @abc.abstractmethod
    def create(cls, config: Any, devices: int, memory: float) -> Self:
        """Or raise a `ConfigError`. `memory` is in bytes, for each device."""

    @abc.abstractmethod
    def init(self, key: Array, start: Policy | None = None) -> AnyState:
        """From a key's raw data, and perhaps a policy whose weights to start from."""

    @abc.abstractmethod
    def step(self, state: AnyState) -> tuple[AnyState, Metrics]:
        """One generation. Its metrics are alike on all devices.

        They include "episode_return", "fault" as an index in `FAULTS`, and "new_steps" unless
        `steps_per_generation` says.
        """

    @abc.abstractmethod
    def user_calls(self) -> Calls:
        """The user's code by name, each piece bound to inputs that are always the same."""

    @property
    def steps_per_generation(self) -> int | None:
        """None if it varies."""
        return None

    @property
    def agent_settings(self) -> dict[str, Any]:
        """The settings of which the policy's agent holds a copy."""
        return {"observation_clip": self.config.observation_clip}

    def progress(self, generation: Array) -> Array:
        """The share of the run that is done, for a schedule."""
        # A user's own loop may go past the end, where a falling one would stop all learning.
        return generation % self.generations / self.generations

    def env_states(self, state: AnyState) -> Any:
        """Those of the episodes under way, if any outlive a generation."""
        return None

    def with_new_episodes(self, stored: Any, fresh: Any) -> Any:
        """The `per_device` to resume from, if the stored one's episodes lived on the host."""
        return fresh

    @property
    def axis(self) -> str | None:
        return DEVICE_AXIS if self.devices > 1 else None
