"""What rollouts, the learner and `Policy` need of an agent."""

from typing import Any, NamedTuple, Protocol, Self

import flax.linen as nn
from jax import Array

from epo_jax.agents.genome import Genome
from epo_jax.agents.trajectory import Trajectory
from epo_jax.envs.observations import Observations
from epo_jax.ops.lineage import Lineage
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange

ParamGroups = dict[str, Any]
"""Weights or their gradients, by group. Each group has an optimiser of its own."""

Memory = dict[str, Array]
"""What an agent carries from one step to the next. It may be empty."""


class Decision(NamedTuple):
    memory: Memory
    action: Array
    log_prob: Array
    extras: Any  # for `Trajectory.extras`


class AgentOutput(NamedTuple):
    """What an agent computes for each step. What it does not run is None."""

    distribution: Any  # over actions
    critic: Any  # [..., bins], which `value_range.decode` turns into values
    hidden: Any  # [..., features], from the actor's torso
    memory: Memory  # the recurrent layers' states after each step
    encoded: Any = None  # [..., features], from the actor's encoder
    arrival: Any = None  # the value that the step before bootstraps from. None: the critic's
    losses: Any = None  # any of the agent's own, by the names of their metrics


class Agent(Protocol):
    """Networks and their statistics, as a pytree. Weights, genes and memory are passed in.

    An observation is flattened and not normalised, [..., genes, features], with a column for each
    gene of the genome. Memories, actions and values start with the same axes.
    """

    @property
    def observation_moments(self) -> RunningMoments | None: ...

    @property
    def value_range(self) -> ValueRange: ...

    def replace(self, **changes: Any) -> Self: ...

    # Acting

    def init(self, key: Array, genome: Genome) -> ParamGroups: ...

    def initial_memory(self, shape: tuple[int, ...]) -> Memory:
        """For the start of an episode."""

    def with_reward(self, memory: Memory, reward: Array) -> Memory:
        """A memory from `initial_memory` or `act`, made ready for the next step."""

    def noise(self, key: Array, steps: int, shape: tuple[int, ...]) -> Any:
        """The randomness of that many steps, so that a loop can draw it all before it starts."""

    def act(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array, noise: Any
    ) -> Decision:
        """One step. With `noise=None` it is greedy."""

    def value(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array
    ) -> Array:
        """In reward units."""

    # Learning

    def unroll(
        self, params: ParamGroups, genome: Genome, memory: Memory, trajectory: Trajectory
    ) -> AgentOutput:
        """Replay a trajectory from the memory at its start. Without memory, any steps will do."""

    def next_value(
        self, params: ParamGroups, genome: Genome, memory: Memory, step: Trajectory
    ) -> Array:
        """What single steps bootstrap from. `memory` is what `unroll` gave for them."""

    def constrain(self, params: ParamGroups) -> ParamGroups:
        """Weights after a gradient step, brought back within any bounds."""

    def inherit(self, params: ParamGroups, lineage: Lineage) -> ParamGroups:
        """With any weights that each gene has of its own passed on to the new genes."""

    def widen(self, params: ParamGroups, genes: Any) -> ParamGroups:
        """With any noise of the marked `genes` at least as wide as it started."""

    def for_acting(self) -> Self:
        """The agent without the work that only values need."""

    def for_valuing(self) -> Self:
        """The agent without the work that only actions need."""

    def hidden_size(self, params: ParamGroups, genome: Genome) -> int: ...

    def needs(self, role: str) -> Observations:
        """The parts of an observation on which the "actor" or the "critic" depends."""

    def encode(self, params: ParamGroups, observation: Array) -> Array:
        """The first encoder's features."""

    def normalize(self, observation: Array, limit: float | None = None) -> Array:
        """As a network without an encoder reads it, or clipped at another `limit`."""

    @property
    def encoder(self) -> nn.Module | None:
        """The first encoder, if there is one."""

    @property
    def has_modules(self) -> bool:
        """Whether any part of it is the user's code."""

    @property
    def encoder_groups(self) -> list[str]: ...

    def groups_of(self, role: str) -> list[str]:
        """Those that the "actor" or the "critic" reads."""
