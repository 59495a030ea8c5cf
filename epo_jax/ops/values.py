"""Between the critic's outputs and values in reward units."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.naming import static, stored
from epo_jax.ops import hl_gauss
from epo_jax.ops.collectives import pooled_max


class ValueRange(struct.PyTreeNode):
    """The values that the critic's outputs span.

    Outputs have shape [..., bins]. Several bins are an HL-Gauss histogram over the range. One is
    a squared-error critic's number, with −1 and 1 at the range's ends.

    Unless `fixed`, the range starts as [0, 0] and grows to hold the targets. It then has no
    unit of its own, so learning is the same at any reward scale.
    """

    low: Array = stored("low")
    high: Array = stored("high")
    fixed: bool = static()

    @property
    def width(self) -> Array:
        return jnp.maximum(self.high - self.low, 1e-30)

    def in_hundredths(self, differences: Array) -> Array:
        """Differences of values, in a unit that does not depend on the reward's scale."""
        return differences / self.width * 100

    def cover(self, targets: Array, axis_name: str | None = None) -> "ValueRange":
        """The range, grown to hold `targets`."""
        if self.fixed:
            return self
        below, above = pooled_max(jnp.stack([-targets.min(), targets.max()]), axis_name)
        return self.replace(low=jnp.minimum(self.low, -below), high=jnp.maximum(self.high, above))

    def decode(self, outputs: Array) -> Array:
        """Values, from the critic's outputs."""
        values = self._unclipped(outputs)
        # Unclipped, an overshoot would widen the range, which scales up the next overshoot.
        return values if self.fixed else jnp.clip(values, self.low, self.high)

    def loss(self, outputs: Array, targets: Array) -> Array:
        """The critic's loss for each target."""
        bins = outputs.shape[-1]
        start, span = self._placement(bins)
        position = start + (targets - self.low) / self.width * span
        if bins == 1:
            return jnp.square(outputs[..., 0] - position)
        return hl_gauss.loss(outputs, position)

    def clipped_loss(
        self, outputs: Array, targets: Array, old: Array, reach: ArrayLike, classic: bool
    ) -> Array:
        """The loss, for a critic that should stay within `reach` of its `old` values.

        The classic form is PPO's: the larger of the plain loss and that of the clipped value. It
        needs one bin. The other is the smaller of the plain loss and that of the clipped target,
        and 0 for a value that has already left the reach towards its target.
        """
        plain, values = self.loss(outputs, targets), self._unclipped(outputs)
        low, high = old - reach, old + reach
        if classic:
            error = (jnp.clip(values, low, high) - targets) * 2 / self.width
            return jnp.maximum(plain, jnp.square(error))
        beyond = ((targets < values) & (values < low)) | ((high < values) & (values < targets))
        clipped = self.loss(outputs, jnp.clip(targets, low, high))
        return jnp.where(beyond, 0.0, jnp.minimum(plain, clipped))

    def _unclipped(self, outputs: Array) -> Array:
        bins = outputs.shape[-1]
        start, span = self._placement(bins)
        position = outputs[..., 0] if bins == 1 else hl_gauss.expectation(outputs)
        return self.low + (position - start) / span * self.width

    def _placement(self, bins: int) -> tuple[float, float]:
        """Where the range starts on the outputs' axis, and its length there."""
        if bins == 1:
            return -1.0, 2.0
        # A margin of bins keeps the Gaussian of an extreme target whole, and so its mean unbiased.
        margin = 0.0 if self.fixed else min(3 * hl_gauss.SIGMA, bins / 4)
        return margin, bins - 2 * margin
