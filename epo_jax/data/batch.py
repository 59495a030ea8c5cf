"""The batch that a learner reads, and its minibatches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.protocol import Memory
from epo_jax.agents.trajectory import Trajectory
from epo_jax.envs.protocol import SHAPED_REWARD
from epo_jax.ops.randomness import partitions


class Batch(struct.PyTreeNode):
    """Axes are [time, environments, columns]: a column for each gene, then any that are relabelled.

    In a minibatch of single steps they are [samples, columns].
    """

    trajectory: Trajectory
    memory: Memory  # the agent's before the first step, with an axis of one for time
    reward: Array  # what is learnt from: the environment's, screened, and with any bonus
    trusted: Array | None = None  # which steps' targets may widen the value range. None: all
    aux: Any = None  # what add-ons keep for their losses
    # In add-ons' losses: what the networks saw after `transform`, and the actor's encoding of it.
    views: tuple[tuple[Array, Any], ...] = ()
    importance: Array | None = None  # each step's weight in the policy loss. None: 1
    trace: Array | None = None  # each step's λ. None: `gae_lambda`
    novelty: Array | None = None  # the advantage that curious genes follow, normalised
    value: Any = None
    advantage: Any = None  # in reward units
    scaled_advantage: Any = None  # as the policy loss takes it

    @classmethod
    def of(cls, trajectory: Trajectory, memory: Memory) -> "Batch":
        reward = trajectory.reward
        if trajectory.info and SHAPED_REWARD in trajectory.info:
            reward = jnp.where(trajectory.lost > 0, 0.0, trajectory.info[SHAPED_REWARD])
        return cls(trajectory, {name: x[None] for name, x in memory.items()}, reward)

    @property
    def target(self) -> Array:
        """For the critic."""
        return self.value + self.advantage

    @property
    def first_memory(self) -> Memory:
        return {name: x[0] for name, x in self.memory.items()}

    def with_curiosity(self, share: ArrayLike) -> "Batch":
        """With this share of each column's advantage taken from `novelty`."""
        if self.novelty is None:
            return self
        mixed = (1 - share) * self.scaled_advantage + share * self.novelty
        return self.replace(scaled_advantage=mixed)

    def first_columns[Tree](self, tree: Tree, count: int) -> Tree:
        """Of arrays that start with this batch's axes."""
        axis = self.reward.ndim - 1
        return jax.tree.map(lambda x: jax.lax.slice_in_dim(x, 0, count, axis=axis), tree)


class Minibatches(NamedTuple):
    """How one device deals a batch out. Every minibatch has equally many steps of each column."""

    length: int
    envs: int
    per_epoch: int
    epochs: int
    sequences: bool  # whether each environment's steps stay together, and in order

    def indices(self, key: Array) -> Array:
        """[epochs × per_epoch, samples]: places among one column's steps or sequences."""
        items = self.envs if self.sequences else self.envs * self.length
        return jnp.concatenate(partitions(key, items, self.per_epoch, self.epochs))

    def take[Tree](self, indices: Array, batch: Tree) -> Tree:
        def sequences(x: Array) -> Array:
            return x[:, indices]

        def steps(x: Array) -> Array:
            return x.reshape(len(x) * self.envs, -1)[indices].reshape(len(indices), *x.shape[2:])

        return jax.tree.map(sequences if self.sequences else steps, batch)
