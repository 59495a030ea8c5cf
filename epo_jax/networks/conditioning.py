"""How a gene changes a network.

All of it depends on the gene alone, so it is computed once for each gene and not for each
sample. That halves a network's arithmetic, in the backward pass too.
"""

from collections.abc import Callable

import flax.linen as nn
from jax import Array

from epo_jax.networks.config import Network
from epo_jax.networks.layers import dense

Express = Callable[[Array, int], Array]
"""Applies the genes to the rows of the layer with the given index."""


class GeneMapping(nn.Module):
    """StyleGAN2's mapping network (arXiv 1912.04958), then a projection to `features`."""

    features: int

    @nn.compact
    def __call__(self, genes: Array) -> Array:
        for index in range(2):
            # Large weights scaled down: under Adam they learn at a tenth of the rate.
            layer = nn.Dense(
                genes.shape[-1], kernel_init=nn.initializers.normal(1.0), name=f"layer_{index}"
            )
            genes = nn.leaky_relu(0.1 * layer(genes), 0.02)
        return nn.silu(dense(genes, self.features, "projection"))


def expression(network: Network, genes: Array | None, samples: int) -> Express:
    """Make the calling module's gene layers, for rows that hold `samples` of each gene in turn."""
    if genes is None:
        return lambda rows, layer: rows
    width = network.width

    def by_gene(rows: Array) -> Array:
        return rows.reshape(-1, len(genes), samples, width)

    if network.conditioning == "add":
        offset = dense(genes, width, "gene_offset", bias=False)[:, None]
        return lambda rows, layer: rows if layer else (by_gene(rows) + offset).reshape(rows.shape)

    style = GeneMapping(2 * width, name="gene_mapping")(genes)

    def film(rows: Array, layer: int) -> Array:
        # Zero weights: at first every gene is the same policy.
        scale = dense(style, width, f"film_scale_{layer}", gain=0, bias=False)[:, None]
        shift = dense(style, width, f"film_shift_{layer}", gain=0, bias=False)[:, None]
        return (by_gene(rows) * (1 + scale) + shift).reshape(rows.shape)

    return film
