"""What a generation asks of its population. The answers here are those of plain PPO."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.genome import Genome, LatentGenome
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.data.batch import Batch
from epo_jax.ops.lineage import Lineage
from epo_jax.population.fitness import Scores


class ColumnWeights(NamedTuple):
    """For all columns of a batch alike, or for each."""

    loss: ArrayLike
    entropy: ArrayLike


class Population:
    """One policy, without genes."""

    @property
    def size(self) -> int:
        """The genes that play side by side."""
        return 1

    @property
    def reported(self) -> int:
        """How many of the first genes have the returns that the run reports."""
        return self.size

    @property
    def own_noise(self) -> bool:
        """Whether each gene has a Gaussian deviation of its own."""
        return False

    def first_genome(self, key: Array) -> Genome:
        return Genome()

    def first_fittest(self, inherited: Array) -> Array:
        """The gene that acts by default, in a run that starts from a policy with this one."""
        return inherited

    def relabel(self, policy: Policy, batch: Batch, gae_lambda: ArrayLike, key: Array) -> Batch:
        """The batch, with any further columns to learn from after the genes' own."""
        return batch

    def by_column(self, genome: Genome) -> Genome:
        """The genome with a gene for each column of that batch."""
        return genome

    def column_weights(self, entropy_weight: ArrayLike) -> ColumnWeights:
        return ColumnWeights(1.0, entropy_weight)

    def trainable(self, genome: Genome) -> ParamGroups:
        """The genes as a group of weights, if they follow gradients."""
        return {}

    def losses(self, genome: Genome) -> dict[str, Array]:
        return {}

    def constrain(self, genome: Genome) -> Genome:
        """Genes that have followed gradients, brought back to where genes must lie."""
        return genome

    def evolve(
        self, policy: Policy, scores: Scores, scored: Array, generation: Array, key: Array
    ) -> tuple[Policy, Lineage]:
        """Select, if fitness has just been `scored`. All devices do so alike, from the same key."""
        return policy, Lineage.unchanged(self.size)


@dataclasses.dataclass(frozen=True)
class SampledLatents(Population):
    """Each episode draws its own gene, so there is nothing to select."""

    gene_size: int

    def first_genome(self, key: Array) -> Genome:
        return LatentGenome(jnp.zeros((1, self.gene_size), jnp.float32))
