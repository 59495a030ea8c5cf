"""The genes that condition an agent."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.naming import stored
from epo_jax.ops.randomness import noise


class Genome(struct.PyTreeNode):
    """A gene for each column of a batch of shape [..., columns, features]."""

    genes: Array | None = stored("genes", default=None)  # [columns, gene size]. None: plain PPO
    # Each column's place in the pool, by which an agent finds a gene's own weights. None: in order.
    places: Array | None = stored("places", default=None)
    traits: dict[str, Array] | None = stored("traits", default=None)  # each [columns]

    @property
    def size(self) -> int:
        return 1 if self.genes is None else self.genes.shape[-2]

    @property
    def gene_size(self) -> int:
        return 0 if self.genes is None else self.genes.shape[-1]

    def take(self, places: Array) -> Self:
        """These of the pool's genes, which may repeat."""
        if self.genes is None:
            return self
        genes, traits = jax.tree.map(lambda x: jnp.asarray(x)[places], (self.genes, self.traits))
        return self.replace(genes=genes, places=places, traits=traits)

    def new_latent(self, key: Array) -> tuple[Array, Array | None]:
        """What a new episode draws for itself, after the key that is left for its reset."""
        return key, None

    def with_latents(self, latents: Array | None) -> Self:
        """The genome for steps whose episodes have drawn these."""
        return self


class LatentGenome(Genome):
    """Each episode draws a gene from N(0, I). `genes` holds their mean, which acts by default."""

    def new_latent(self, key: Array) -> tuple[Array, Array]:
        key, latent_key = jax.random.split(key)
        return key, noise(jax.random.normal, latent_key, (self.gene_size,))

    def with_latents(self, latents: Array | None) -> Self:
        return self.replace(genes=latents)
