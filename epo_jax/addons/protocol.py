"""The hooks through which an add-on joins a generation. Each does nothing until overridden."""

from typing import Any, ClassVar, NamedTuple

from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import AgentOutput
from epo_jax.agents.trajectory import Trajectory
from epo_jax.data.batch import Batch
from epo_jax.envs import Task
from epo_jax.naming import stored
from epo_jax.ops.lineage import Lineage
from epo_jax.settings import NonNegative, Settings


class AddOnState(struct.PyTreeNode):
    """Each part is any pytree of arrays, and keeps its shapes. All are saved with the run."""

    params: Any = stored("params", default=None)  # follow the gradient of `loss`
    shared: Any = stored("shared", default=None)  # one copy for the run, averaged over devices
    per_env: Any = stored("per_env", default=None)  # [environments, genes, ...]


class AddOnOutput(NamedTuple):
    """What an add-on makes of a rollout. Arrays are [time, environments, genes, ...]."""

    state: AddOnState
    rewards: Array | None = None  # added to the environment's for learning, but not for fitness
    aux: Any = None  # comes back as `batch.aux`, cut up as the steps are


class Context(NamedTuple):
    """The run that an add-on has joined."""

    policy: Policy  # as it is now. In `loss`, gradients reach its weights
    generation: Array
    shape: tuple[int, int]  # [environments, genes] on this device
    axis: str | None  # of the devices, for `jax.lax.psum` and its kin. None on one device

    @property
    def observation_size(self) -> int:
        return self.policy.env.observations.size

    @property
    def action_size(self) -> int:
        return self.policy.env.actions.size

    @property
    def hidden_size(self) -> int:
        """Of `outputs.hidden`, from the actor's torso."""
        return self.policy.agent.hidden_size(self.policy.params, self.policy.genome)

    def normalize(self, observation: Array) -> Array:
        """A trajectory's observations as the networks read them: [..., observation_size]."""
        return self.policy.agent.normalize(observation)

    def encode(self, action: Array) -> Array:
        """A trajectory's actions as floats, one-hot for choices: [..., action_size]."""
        return self.policy.env.actions.encode(action)


class AddOn(Settings):
    """Subclass it, and override any hooks. Annotated attributes become settings.

    >>> class StepCost(AddOn):
    ...     cost: float = 0.01
    ...     def on_rollout(self, state, trajectory, key, context):
    ...         return AddOnOutput(state, rewards=-self.cost * ~trajectory.terminated)
    >>> StepCost(cost=0.1)
    StepCost(cost=0.1)
    """

    # Of the AdamW that trains its params. A subclass may make settings of them.
    learning_rate = 3e-4
    weight_decay = 0.01

    clipped: ClassVar[bool] = True
    """Whether `max_grad_norm` bounds its gradient."""
    restarts: ClassVar[bool] = False
    """Whether its params, shared state and optimiser start afresh after every selection."""
    needs_sequences: ClassVar[bool] = False
    """Whether minibatches must be [time, environments, genes], and not single steps."""
    views: ClassVar[int] = 1
    """How often a minibatch is transformed. The policy is the mean over these views."""

    def check(self, env: Task, has_genes: bool) -> None:
        """Raise a `ConfigError` if it cannot work here."""

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        """About how many weights it has, and numbers for each step. `width` is the actor's."""
        return 0, 0

    def init(self, key: Array, context: Context) -> AddOnState:
        """`key` is the same on all devices."""
        return AddOnState()

    def on_rollout(
        self, state: AddOnState, trajectory: Trajectory, key: Array, context: Context
    ) -> AddOnOutput:
        """Look at a new rollout, before advantages are estimated."""
        return AddOnOutput(state)

    def transform(self, batch: Batch, key: Array, context: Context) -> Batch:
        """A minibatch, as the actor and the critic should learn from it."""
        return batch

    def loss(
        self, state: AddOnState, batch: Batch, outputs: AgentOutput, key: Array, context: Context
    ) -> Array | None:
        """One number to add to a minibatch's loss. `batch` is from before any `transform`."""
        return None

    def edit_weights(self, weights: Any, key: Array, context: Context) -> Any:
        """The actor's or the critic's, at the end of a generation. All devices have this `key`."""
        return weights

    def on_generation_end(
        self, state: AddOnState, lineage: Lineage, context: Context
    ) -> AddOnState:
        """After any selection. `lineage.inherit` passes on whatever is kept for each gene."""
        return state


class Learning(AddOn):
    """An add-on whose optimiser has settings."""

    learning_rate: NonNegative = 3e-4
    """The step size of its own optimiser."""
    weight_decay: NonNegative = 0.01
    """The weight decay of its own optimiser."""
