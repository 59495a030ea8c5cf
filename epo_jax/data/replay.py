"""A replay buffer on the device: a ring of steps for each environment.

So a device's share goes with its environments, and a run can resume on any number of devices.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.data.batch import Batch
from epo_jax.naming import stored
from epo_jax.ops.trees import merge_axes


class Steps(struct.PyTreeNode):
    """What learning needs of each step. Observations that are bytes stay so."""

    observation: Array = stored("observation")
    action: Array = stored("action")
    reward: Array = stored("reward")
    next_observation: Array = stored("next_observation")  # before any reset
    terminated: Array = stored("terminated")  # a step that was only truncated still bootstraps
    sound: Array = stored("sound")  # or it was lost to a NaN, and counts for nothing

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """[environments, time, ...], from a batch of one column."""
        steps = batch.trajectory
        after = steps.next_observation.astype(steps.observation.dtype)
        rows = cls(
            steps.observation, steps.action, batch.reward, after, steps.terminated, steps.lost == 0
        )
        return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), rows)


class Replay(struct.PyTreeNode):
    steps: Steps = stored("steps")  # [environments, slots, ...]
    # These two are [environments], and alike for all.
    cursor: Array = stored("cursor")
    filled: Array = stored("filled")

    @classmethod
    def empty(cls, observation: Array, slots: int) -> Self:
        """For observations like these, [environments, features]."""
        envs, features = observation.shape
        rows = jnp.zeros((envs, slots, features), observation.dtype)
        zeros, no = jnp.zeros((envs, slots), jnp.int32), jnp.zeros((envs, slots), bool)
        steps = Steps(rows, zeros, zeros.astype(jnp.float32), rows, no, no)
        return cls(steps, zeros[:, 0], zeros[:, 0])

    def add(self, new: Steps) -> Self:
        """In place of the oldest steps. Their number must divide the slots."""

        def write(ring: Array, x: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(
                ring, x.astype(ring.dtype), self.cursor[0], 1
            )

        slots, count = self.steps.reward.shape[1], new.reward.shape[1]
        return self.replace(
            steps=jax.tree.map(write, self.steps, new),
            cursor=(self.cursor + count) % slots,
            filled=jnp.minimum(self.filled + count, slots),
        )

    def draw(self, key: Array, batches: int, size: int) -> Array:
        """[batches, size] places, uniform over the steps that it holds."""
        envs, slots = self.steps.reward.shape
        drawn = jax.random.randint(key, (batches * size,), 0, envs * self.filled[0])
        return (drawn % envs * slots + drawn // envs).reshape(batches, size)

    def take(self, places: Array) -> Steps:
        return jax.tree.map(lambda x: x[places], merge_axes(self.steps))
