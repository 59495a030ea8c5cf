"""Means and variances: of one batch, and running over all batches so far."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.naming import stored
from epo_jax.ops.collectives import gathered, pooled_mean, pooled_sum


def moments(rows: Array, axis_name: str | None = None) -> tuple[Array, Array]:
    """Mean and biased variance over the first axis, and over devices with equally many rows."""
    mean = pooled_mean(rows.mean(axis=0), axis_name)
    return mean, pooled_mean(jnp.square(rows - mean).mean(axis=0), axis_name)


def all_finite(tree: Any) -> Array:
    """Whether no array in the tree holds a NaN or an infinity, for which alone x·0 is not 0."""
    return jnp.asarray(sum((x * 0).sum() for x in jax.tree.leaves(tree))) == 0


class RunningMoments(struct.PyTreeNode):
    """The mean and variance of every row seen so far, merged by Chan's formula.

    >>> seen = RunningMoments.guess(jnp.zeros((1, 1))).update(jnp.array([[1.0], [5.0]]))
    >>> float(seen.mean[0]), float(seen.variance[0])
    (3.0, 4.0)
    """

    mean: Array = stored("mean")
    variance: Array = stored("variance")
    count: Array = stored("count")

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "RunningMoments":
        return cls(*jnp.zeros((3, *shape), jnp.float32))

    @classmethod
    def guess(cls, samples: Array, axis_name: str | None = None) -> "RunningMoments":
        """Statistics to use until the first `update`, which replaces them whole."""
        rows = samples.reshape(-1, samples.shape[-1])
        rows = gathered(rows[:: -(-len(rows) // 64)], axis_name)
        # Medians, so that no glitch counts.
        middle = jnp.sort(rows, axis=0)[len(rows) // 2]
        variance = jnp.sort(jnp.square(rows - middle), axis=0)[len(rows) // 2]
        # First observations vary far less than later ones will.
        return cls(middle, jnp.maximum(variance, 1.0), jnp.zeros((), middle.dtype))

    @classmethod
    def of(
        cls, x: Array, chosen: Array, axes: tuple[int, ...] | None, axis_name: str | None
    ) -> "RunningMoments":
        """Of the `chosen` numbers, over these leading `axes` or all, and over devices."""
        sums = x.sum(axes, where=chosen), chosen.sum(axes, jnp.float32)
        total, count = pooled_sum(sums, axis_name)
        mean = total / jnp.maximum(count, 1)
        squares = pooled_sum(jnp.square(x - mean).sum(axes, where=chosen), axis_name)
        return cls(mean, squares / jnp.maximum(count, 1), count)

    def update(
        self, samples: Array, axis_name: str | None = None, reach: Array | None = None
    ) -> "RunningMoments":
        """Take in `samples`, of shape [..., features], each as at most `reach` from the mean."""
        # Summing offsets keeps float32's digits when the mean is far from zero.
        offsets = (samples - self.mean).reshape(-1, samples.shape[-1])
        if reach is not None:
            offsets = jnp.clip(offsets, -reach, reach)
        shift, variance = moments(offsets, axis_name)
        return self.merge(shift, variance, pooled_sum(float(len(offsets)), axis_name))

    def merge(self, shift: Array, variance: Array, added: Array | float) -> "RunningMoments":
        """Take in `added` rows with this variance, whose mean lies `shift` from the running one."""
        share = added / jnp.maximum(self.count + added, 1)
        return RunningMoments(
            mean=self.mean + share * shift,
            variance=(1 - share) * (self.variance + share * shift**2) + share * variance,
            count=self.count + added,
        )

    def normalize(self, samples: Array) -> Array:
        """(x − mean) / deviation. A feature that has never varied gives 0."""
        return (samples - self.mean) / jnp.maximum(jnp.sqrt(self.variance), 1e-12)
