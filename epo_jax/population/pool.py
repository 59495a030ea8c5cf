"""A pool of genes that evolve, and may follow gradients too."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.genome import Genome
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.ops.genetics import Evolution, ranking, select, spread_loss
from epo_jax.ops.linalg import unit
from epo_jax.ops.lineage import Lineage
from epo_jax.ops.randomness import noise
from epo_jax.ops.trees import where
from epo_jax.population.protocol import Moment, Population
from epo_jax.settings import NonNegative, Settings


class GeneLearning(Settings):
    """Genes follow their gradients as well as evolving."""

    learning_rate: NonNegative = 1e-5
    """The step size of the genes' optimiser."""
    weight_decay: NonNegative = 0.01
    """The weight decay of the genes' optimiser."""
    spread_weight: NonNegative = 0.0
    """The weight of a loss, the mean of exp(−distance), that pushes genes apart."""


@dataclasses.dataclass(frozen=True)
class Pool(Population):
    shape: tuple[int, int]  # genes, and the size of each
    evolution: Evolution | None
    learning: GeneLearning | None
    initializer: Callable[[Array, tuple[int, int]], Array] | None
    scale: ArrayLike
    unit_genes: bool

    @property
    def size(self) -> int:
        return self.shape[0]

    @property
    def in_rounds(self) -> bool:
        return True

    @property
    def has_master(self) -> bool:
        return False

    def first_genome(self, key: Array) -> Genome:
        if self.initializer is None:
            genes = noise(jax.random.normal, key, self.shape)
        else:
            genes = self.initializer(key, self.shape).astype(jnp.float32)
        return Genome(self._in_bounds(genes * self.scale))

    def trainable(self, genome: Genome) -> ParamGroups:
        return {"genes": genome.genes} if self.learning else {}

    def losses(self, genome: Genome) -> dict[str, Array]:
        if self.learning is None or genome.genes is None:
            return {}
        spread = spread_loss(genome.genes, self.evolution.islands if self.evolution else 1)
        return {"spread_loss": self.learning.spread_weight * spread}

    def constrain(self, genome: Genome) -> Genome:
        if self.learning is None or genome.genes is None:
            return genome
        return genome.replace(genes=self._in_bounds(genome.genes))

    def evolve(
        self, state: None, policy: Policy, moment: Moment, key: Array
    ) -> tuple[None, Policy, Lineage]:
        scores, scored = moment.scores, moment.scored
        genes, lineage = policy.genes, Lineage.unchanged(self.size)
        assert genes is not None
        if (evolution := self.evolution) is not None:
            done, period = moment.generation + 1, evolution.migrate_every
            migration = done // period > (done - scores.age) // period
            bred, descent = select(key, genes, scores.fitness, evolution, migration)
            selected = scored & descent.selected & (scores.age >= evolution.every)
            renewed = selected & self.replaceable()
            # Scaling a gene that has length 1 already could still round it.
            genes = where(renewed & (bred != genes).any(axis=1), self._in_bounds(bred), genes)
            lineage = Lineage(*where(renewed, descent[:-1], lineage[:-1]), selected=selected)
        fittest = jnp.where(scored, self.default_gene(scores.fitness), policy.fittest)
        policy = policy.replace(
            genome=policy.genome.replace(genes=genes),
            params=policy.agent.inherit(policy.params, lineage),
            fittest=fittest.astype(jnp.int32),
        )
        return state, policy, lineage

    def metrics(self, state: None, genome: Genome, lineage: Lineage) -> dict[str, Array]:
        nearer = jnp.where(lineage.mix > 0.5, lineage.parents[:, 1], lineage.parents[:, 0])
        return {"parent": nearer.astype(jnp.float32)}

    def replaceable(self) -> Array:
        """Which genes selection may change."""
        return jnp.ones(self.size, bool)

    def default_gene(self, fitness: Array) -> ArrayLike:
        return ranking(fitness)[-1]

    def _in_bounds(self, genes: Array) -> Array:
        return unit(genes) if self.unit_genes else genes


def gene_spread(genes: Array | None) -> Array:
    """The deviation between genes, as a root mean square over their coordinates."""
    return jnp.zeros((), jnp.float32) if genes is None else jnp.sqrt(genes.var(axis=0).mean())
