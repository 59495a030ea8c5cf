"""Shrink-and-perturb (Ash and Adams, arXiv 1910.08475), which keeps networks able to learn."""

from typing import Any

import jax
from jax import Array

from epo_jax.addons.protocol import AddOn, Context
from epo_jax.ops.weight_space import shrink_and_perturb
from epo_jax.settings import Count, Fraction, NonNegative


class ShrinkAndPerturb(AddOn):
    """Now and then, pull the actor and critic towards 0 and add noise."""

    every: Count = 100
    """Generations from the start to the first time, and from each time to the next."""
    shrink: Fraction = 0.5
    """The share of each weight that is taken away."""
    perturb: NonNegative = 0.01
    """The deviation of the noise."""

    def edit_weights(self, weights: Any, key: Array, context: Context) -> Any:
        return jax.lax.cond(
            (context.generation + 1) % self.every == 0,
            lambda: shrink_and_perturb(key, weights, self.shrink, self.perturb),
            lambda: weights,
        )
