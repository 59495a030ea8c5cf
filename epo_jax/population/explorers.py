"""A population that breeds explorers where the reward has nothing more to teach.

Explorers cost return through the weights that all genes share. So while returns vary, every gene is
a plain copy of gene 0, and the run is PPO. Three kinds of selection change that:

- Waking. Returns have gone flat, and most genes mutate into explorers.
- Breeding. The explorer that finds least gives way to a child of the one that finds most.
- A sweep. A gene has clearly beaten the flat return, and all become plain copies of it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.genome import Genome
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.data.batch import Batch
from epo_jax.naming import stored
from epo_jax.ops.collectives import pooled_mean
from epo_jax.ops.genetics import Evolution
from epo_jax.ops.lineage import Lineage
from epo_jax.ops.randomness import noise
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.trees import where
from epo_jax.ops.values import ValueRange
from epo_jax.population.novelty import Novelty, Surprise
from epo_jax.population.plateau import Returns
from epo_jax.population.pool import Pool
from epo_jax.population.protocol import ColumnWeights, Moment, Population
from epo_jax.population.traits import Traits, explores

_RENEWAL = 0.3  # the latest generation's share in a gene's surprise
_CHILD_MUTATION = 0.2  # of `Evolution.mutation`: a child stays near enough to act like its parent


class Fallback(struct.PyTreeNode):
    """The policy as it was when the genes woke. Explorers can spoil the weights that they share."""

    params: ParamGroups = stored("params")
    genome: Genome = stored("")
    observation_moments: RunningMoments | None = stored("observation_moments")
    value_range: ValueRange = stored("value_range")

    @classmethod
    def of(cls, policy: Policy) -> "Fallback":
        return cls(policy.params, policy.genome, policy.observation_moments, policy.value_range)

    def restored(self, policy: Policy) -> Policy:
        agent = policy.agent.replace(
            observation_moments=self.observation_moments, value_range=self.value_range
        )
        return policy.replace(agent=agent, params=self.params, genome=self.genome)


class Exploring(struct.PyTreeNode):
    novelty: Novelty = stored("novelty")
    surprise: Array = stored("surprise")  # [genes]: the mean over each one's recent steps
    returns: Returns = stored("returns")
    fallback: Fallback = stored("fallback")


@dataclasses.dataclass(frozen=True)
class Explorers(Population):
    pool: Pool  # which draws the explorers' genes, and may have a master
    traits: Traits
    axis: str | None

    @property
    def size(self) -> int:
        return self.pool.size

    @property
    def own_noise(self) -> bool:
        return True

    @property
    def in_rounds(self) -> bool:
        return False

    def first_genome(self, key: Array) -> Genome:
        genes = jnp.zeros(self.pool.shape, jnp.float32)
        return Genome(genes, traits=self.traits.graded(genes[:, 0]))

    def start(self, policy: Policy, key: Array) -> tuple[Policy, Exploring]:
        novelty_key, gene_key = jax.random.split(key)
        policy = self._swept(policy, policy.fittest).replace(fittest=jnp.zeros((), jnp.int32))
        if self.pool.evolution is None:
            policy = self._woken(policy, gene_key)
        novelty = Novelty.start(novelty_key, policy.env.observations.size)
        surprise = jnp.zeros(self.size, jnp.float32)
        return policy, Exploring(novelty, surprise, Returns.none(self.size), Fallback.of(policy))

    def reported(self, genome: Genome) -> Array:
        return ~explores(genome) | explores(genome).all()

    def typical(self, genome: Genome, observations: Array) -> Array:
        # An explorer can go so far that the policy's own states would shrink to a point.
        return jnp.where(self.reported(genome)[:, None], observations, observations[:, :, :1])

    def on_rollout(
        self, state: Exploring, policy: Policy, batch: Batch, key: Array
    ) -> tuple[Exploring, Batch]:
        steps, zeros = batch.trajectory, jnp.zeros_like(batch.reward)
        novelty, found = jax.lax.cond(
            explores(policy.genome).any(),
            lambda: state.novelty.update(policy.agent, steps, key, self.axis),
            lambda: (state.novelty, Surprise(zeros, zeros)),
        )
        latest = pooled_mean(found.surprise.mean(axis=(0, 1)), self.axis)
        surprise = state.surprise + _RENEWAL * (latest - state.surprise)
        returns = state.returns.after(steps, ~explores(policy.genome), self.axis)
        state = state.replace(novelty=novelty, surprise=surprise, returns=returns)
        return state, batch.replace(novelty=found.advantage)

    def relabel(self, policy: Policy, batch: Batch, gae_lambda: ArrayLike, key: Array) -> Batch:
        return self.pool.relabel(policy, batch, gae_lambda, key)

    def by_column(self, genome: Genome) -> Genome:
        columns = self.pool.by_column(genome)
        places = jnp.arange(self.size) if columns.places is None else columns.places
        return columns.replace(places=jnp.where(explores(columns), places, 0))

    def column_weights(self, columns: Genome, entropy_weight: ArrayLike) -> ColumnWeights:
        assert columns.traits is not None
        weights = self.pool.column_weights(columns, entropy_weight)
        entropy = weights.entropy + columns.traits["entropy"]
        return ColumnWeights(weights.loss, entropy, columns.traits["curiosity"])

    def evolve(
        self, state: Exploring, policy: Policy, moment: Moment, key: Array
    ) -> tuple[Exploring, Policy, Lineage]:
        slots, exploring = jnp.arange(self.size), explores(policy.genome)
        # Plain genes have learnt through gene 0's own weights.
        policy = _descended(policy, Lineage.of(jnp.where(exploring, slots, 0)))
        returns, verdict = state.returns.judged(~exploring, moment.progress, self.traits)
        lineage = Lineage.unchanged(self.size)
        if (evolution := self.pool.evolution) is not None:
            awake, late = exploring.any(), moment.progress >= self.traits.until
            wakes = ~awake & verdict.flat & ~late & self.traits.any
            sweeps = awake & (verdict.beaten | late)
            breeds = (exploring.sum() > 1) & ((moment.generation + 1) % evolution.every == 0)

            winner = jnp.where(verdict.beaten, verdict.winner, policy.fittest)
            gained = verdict.beaten | (returns.fitness[winner] > returns.latest)
            survivor = where(gained, policy, state.fallback.restored(policy))
            state = state.replace(fallback=where(wakes, Fallback.of(policy), state.fallback))
            swept = self._swept(survivor, winner), Lineage.of(jnp.full(self.size, winner))
            woken = self._woken(policy, key), Lineage.of(jnp.where(self._ladder() > 0, 0, slots))
            bred = self._bred(policy, state.surprise, evolution, key)
            policy, lineage = where(breeds, bred, (policy, lineage))
            policy, lineage = where(wakes, woken, where(sweeps, swept, (policy, lineage)))
            returns = returns.inherited(lineage)
        fittest = jnp.asarray(self.pool.default_gene(returns.fitness), jnp.int32)
        state = state.replace(surprise=lineage.inherit(state.surprise), returns=returns)
        return state, policy.replace(fittest=fittest), lineage

    def metrics(self, state: Exploring, genome: Genome, lineage: Lineage) -> dict[str, Any]:
        assert genome.traits is not None
        traits = {f"trait_{name}": values for name, values in genome.traits.items()}
        metrics = self.pool.metrics(None, genome, lineage)
        return metrics | traits | {"fitness": state.returns.fitness}

    def _ladder(self) -> np.ndarray:
        """The strength of each gene's traits on waking. A quarter stay with any master."""
        plain = max(self.size // 4, 1) if self.pool.has_master else 0
        rungs = np.maximum(np.arange(self.size, dtype=np.float32) + 1 - plain, 0)
        return rungs / rungs[-1]

    def _woken(self, policy: Policy, key: Array) -> Policy:
        strength, drawn = jnp.asarray(self._ladder()), self.pool.first_genome(key).genes
        assert policy.genes is not None and drawn is not None
        genes = policy.genes + strength[:, None] * drawn
        genome = Genome(genes, traits=self.traits.graded(strength))
        return policy.replace(genome=genome, params=policy.agent.widen(policy.params, strength > 0))

    def _swept(self, policy: Policy, winner: Array) -> Policy:
        policy = _descended(policy, Lineage.of(jnp.full(self.size, winner)))
        plain = self.traits.graded(jnp.zeros(self.size, jnp.float32))
        return policy.replace(genome=policy.genome.replace(traits=plain))

    def _bred(
        self, policy: Policy, surprise: Array, evolution: Evolution, key: Array
    ) -> tuple[Policy, Lineage]:
        exploring, slots = explores(policy.genome), jnp.arange(self.size)
        worst = jnp.argmin(jnp.where(exploring, surprise, jnp.inf))
        best = jnp.argmax(jnp.where(exploring, surprise, -jnp.inf))
        lineage = Lineage.of(jnp.where(slots == worst, best, slots))
        policy, (gene_key, trait_key) = _descended(policy, lineage), jax.random.split(key)
        genome = policy.genome
        assert genome.genes is not None and genome.traits is not None
        deviation = _CHILD_MUTATION * evolution.mutation
        step = deviation * noise(jax.random.normal, gene_key, self.pool.shape)
        mutated = Genome(genome.genes + step, traits=self.traits.mutated(genome.traits, trait_key))
        return policy.replace(genome=where(lineage.replaced, mutated, genome)), lineage


def _descended(policy: Policy, lineage: Lineage) -> Policy:
    params = policy.agent.inherit(policy.params, lineage)
    return policy.replace(genome=lineage.inherit(policy.genome), params=params)
