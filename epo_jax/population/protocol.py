"""What a generation asks of its population. The answers here are those of plain PPO."""

import dataclasses
from typing import Any, NamedTuple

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
    curiosity: ArrayLike = 0.0  # the share of `Batch.novelty` in the advantage


class Moment(NamedTuple):
    """Where the run stands at the end of a generation."""

    generation: Array
    progress: Array  # the share of the run that is done
    scores: Scores
    scored: Array  # whether a round has just closed


class Population:
    """One policy, without genes."""

    @property
    def size(self) -> int:
        """The genes that play side by side."""
        return 1

    @property
    def in_rounds(self) -> bool:
        """Whether fitness comes from rounds of episodes."""
        return False

    @property
    def own_noise(self) -> bool:
        """Whether each gene has a Gaussian deviation of its own."""
        return False

    def first_genome(self, key: Array) -> Genome:
        return Genome()

    def start(self, policy: Policy, key: Array) -> tuple[Policy, Any]:
        """The first policy, which may come from another run, and any state of its own."""
        return policy, None

    def reported(self, genome: Genome) -> Array:
        """Which genes have the returns that the run reports."""
        return jnp.ones(self.size, bool)

    def typical(self, genome: Genome, observations: Array) -> Array:
        """A rollout's observations, as their statistics should take them in."""
        return observations

    def on_rollout(self, state: Any, policy: Policy, batch: Batch, key: Array) -> tuple[Any, Batch]:
        return state, batch

    def relabel(self, policy: Policy, batch: Batch, gae_lambda: ArrayLike, key: Array) -> Batch:
        """The batch, with any further columns to learn from after the genes' own."""
        return batch

    def by_column(self, genome: Genome) -> Genome:
        """The genome with a gene for each column of that batch."""
        return genome

    def column_weights(self, columns: Genome, entropy_weight: ArrayLike) -> ColumnWeights:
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
        self, state: Any, policy: Policy, moment: Moment, key: Array
    ) -> tuple[Any, Policy, Lineage]:
        """Select, if the moment has come. All devices do so alike, from the same key."""
        return state, policy, Lineage.unchanged(self.size)

    def metrics(self, state: Any, genome: Genome, lineage: Lineage) -> dict[str, Array]:
        """Of each gene, after any selection."""
        return {}


@dataclasses.dataclass(frozen=True)
class SampledLatents(Population):
    """Each episode draws its own gene, so there is nothing to select."""

    gene_size: int

    def first_genome(self, key: Array) -> Genome:
        return LatentGenome(jnp.zeros((1, self.gene_size), jnp.float32))
