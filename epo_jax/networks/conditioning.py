"""How a gene changes a network.

All of it depends on the gene alone, so it is computed once for each gene and not for each
sample. That halves a network's arithmetic, in the backward pass too.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.networks.config import Network
from epo_jax.networks.layers import Dense, Expression, silu


class GeneMapping(nn.Module):
    """StyleGAN2's mapping network (arXiv 1912.04958), then a projection to `features`."""

    features: int

    @nn.compact
    def __call__(self, genes: Array) -> Array:
        size = genes.shape[-1]
        for index in range(2):
            # Unit-variance weights scaled down: under Adam they learn at a tenth of the rate.
            layer = Dense(size, gain=math.sqrt(3 * size), name=f"layer_{index}")
            genes = nn.leaky_relu(0.1 * layer(genes), 0.02)
        return silu(Dense(self.features, name="projection")(genes))


def expressions(network: Network, genes: Array | None) -> list[Expression | None]:
    """Make the calling module's gene layers, and return what they do to each of its layers."""
    widths = network.widths
    if genes is None:
        return [None] * len(widths)
    if network.conditioning in ("add", "concat"):
        # A layer that reads the genes beside its input adds a projection of them to its output.
        offset = Dense(widths[0], bias=False, name="gene_offset")(genes)
        return [Expression(None, offset), *[None] * (len(widths) - 1)]

    style = GeneMapping(2 * widths[0], name="gene_mapping")(genes)
    # Zero weights: at first every gene is the same policy.
    films = Dense(2 * sum(widths), gain=0, bias=False, name="film")(style)
    by_layer = jax.lax.split(films, [2 * width for width in widths], axis=1)
    halves = (jnp.split(film, 2, axis=1) for film in by_layer)
    return [Expression(1 + scale, shift) for scale, shift in halves]
