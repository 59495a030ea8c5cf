"""How a gene changes a network.

All of it depends on the gene alone, so it is computed once for each gene and not for each
sample. That halves a network's arithmetic, in the backward pass too.
"""

import math
from collections.abc import Callable

import flax.linen as nn
from jax import Array

from epo_jax.networks.config import Network
from epo_jax.networks.layers import Dense, silu

Express = Callable[[Array, int], Array]
"""Applies the genes to the rows of the layer with the given index."""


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


def expression(network: Network, genes: Array | None) -> Express:
    """Make the calling module's gene layers, for rows that cycle through the genes."""
    if genes is None:
        return lambda rows, layer: rows
    width = network.width

    def by_gene(rows: Array) -> Array:
        return rows.reshape(-1, len(genes), width)

    if network.conditioning == "add":
        offset = Dense(width, bias=False, name="gene_offset")(genes)
        return lambda rows, layer: rows if layer else (by_gene(rows) + offset).reshape(rows.shape)

    style = GeneMapping(2 * width, name="gene_mapping")(genes)
    # Zero weights: at first every gene is the same policy.
    films = Dense(network.depth * 2 * width, gain=0, bias=False, name="film")(style)
    films = films.reshape(len(genes), network.depth, 2, width)

    def film(rows: Array, layer: int) -> Array:
        scale, shift = films[:, layer, 0], films[:, layer, 1]
        return (by_gene(rows) * (1 + scale) + shift).reshape(rows.shape)

    return film
