"""The genetic algorithm: selection, tournaments, crossover, mutation, elitism and migration."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from epo_jax.ops.linalg import norm
from epo_jax.ops.lineage import Lineage
from epo_jax.ops.randomness import noise
from epo_jax.ops.trees import merge_axes, split_axis, where
from epo_jax.settings import STATIC, AboveOne, Count, Fraction, NonNegative, Settings

Share = Annotated[Fraction, STATIC]


class PowerLaw(Settings):
    """A mutation strength drawn for each gene, with a heavy tail (arXiv 1703.03334)."""

    exponent: AboveOne = 1.5
    """The k-th strength is drawn with probability proportional to k to minus this."""
    strengths: Annotated[tuple[NonNegative, ...], STATIC] = tuple(1 + k * 4 / 9 for k in range(10))
    """The multiples of `mutation` to draw from."""


class Firefly(Settings):
    """Genes move towards the fitter ones on their island, in place of breeding."""

    attraction: NonNegative = 2.0
    """The pull of a fitter gene at no distance."""
    absorption: NonNegative = 1.0
    """The pull falls as exp(−absorption · distance² / the genes' mean squared length)."""


class Evolution(Settings):
    """When genes are selected, and how the pool is refilled. Shares are of one island."""

    every: Count = 2
    """The fewest generations from one selection to the next."""
    spread: NonNegative = 0.25
    """Select when best − worst fitness exceeds this share of |median|, plus `min_spread`."""
    min_spread: NonNegative = 0.0
    """The trigger's constant term, in reward units."""
    trigger: Callable[[Array], Array] | None = None
    """Your own trigger, from one island's fitness to a boolean."""
    survivors: Share = 0.25
    """The share of genes that survive: at least two, and never all."""
    tournament: Share = 0.25
    """The share of survivors, at least two, drawn for each child. The best two are its parents."""
    elites: Share = 0.1
    """The share of genes that survive unmutated: at least one, unless this is 0."""
    crossover: Literal["random", "average"] = "random"
    """Each number of a child lies at a random point between its parents', or halfway."""
    mutation: NonNegative = 1.0
    """The deviation of the Gaussian noise added to every gene but the elites."""
    power_law: PowerLaw | None = None
    """Draws a multiple of `mutation` for each gene."""
    firefly: Firefly | None = None
    """Moves genes towards fitter ones, in place of breeding."""
    islands: Count = 1
    """Equal runs of slots that evolve apart."""
    migrants: Share = 0.1
    """The share of non-elites that move on to the next island: at least one, unless this is 0."""
    migrate_every: Count = 100
    """Genes migrate at the first selection after each multiple of this many generations."""


class Sizes(NamedTuple):
    """An `Evolution`'s shares as numbers of genes on one island."""

    survivors: int
    tournament: int
    elites: int
    migrants: int


def sizes(evolution: Evolution, population: int) -> Sizes:
    elites = max(int(evolution.elites * population), evolution.elites > 0)
    survivors = min(max(int(evolution.survivors * population), elites, 2), population - 1)
    tournament = min(max(int(evolution.tournament * survivors), 2), survivors)
    elites = min(elites, survivors)
    migrants = max(int(evolution.migrants * (population - elites)), evolution.migrants > 0)
    return Sizes(survivors, tournament, elites, min(migrants, population - 1))


class Draws(NamedTuple):
    """The standard normal numbers of one step. Each starts with an axis of islands."""

    tournaments: Array  # [children, survivors]: a child's lowest draws enter its tournament
    crossover: Array  # [children, gene size]
    mutation: Array  # [genes, gene size]
    strength: Array  # [genes]
    migration: Array  # [genes]: the lowest draws leave


def draw(key: Array, evolution: Evolution, population: int, gene_size: int) -> Draws:
    each = population // evolution.islands
    survivors = sizes(evolution, each).survivors
    widths = [survivors, gene_size, gene_size, 1, 1]
    # One call: each compiles a generator of its own.
    drawn = noise(jax.random.normal, key, (evolution.islands, each, sum(widths)))
    tournaments, crossover, mutation, strength, migration = jax.lax.split(drawn, widths, axis=2)
    children = each - survivors
    return Draws(
        tournaments[:, :children], crossover[:, :children], mutation,
        strength[..., 0], migration[..., 0],
    )  # fmt: skip


def comparable(fitness: Array) -> Array:
    """Fitness with −∞ for whatever is not finite."""
    return jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf)


def ranking(fitness: Array) -> Array:
    """Slots from the least fit to the fittest. A fitness that is not finite ranks last.

    >>> ranking(jnp.array([2.0, jnp.nan, 1.0])).tolist()
    [1, 2, 0]
    """
    return jnp.argsort(comparable(fitness))


def should_select(fitness: Array, evolution: Evolution) -> Array:
    """max − min > spread·|median| + min_spread, or some but not all of the genes have failed.

    >>> bool(should_select(jnp.array([10.0, 11.0]), Evolution()))
    False
    """
    if evolution.trigger is not None:
        return jnp.asarray(evolution.trigger(fitness), bool)
    ranked = fitness[ranking(fitness)]
    worst, median, best = ranked[0], ranked[(len(ranked) - 1) // 2], ranked[-1]
    wide = best - worst > evolution.spread * jnp.abs(median) + evolution.min_spread
    return jnp.isfinite(best) & (wide | ~jnp.isfinite(worst))


def parents(draws: Array, tournament: int) -> tuple[Array, Array]:
    """Each tournament's best two, as indices among survivors that are in rank order."""
    winners = jnp.sort(jnp.argsort(draws)[:, :tournament])[:, -2:]
    return winners[:, -1], winners[:, 0]


def power_law(quantiles: Array, law: PowerLaw) -> Array:
    """The strengths at these quantiles, which run from 0 to 1.

    >>> power_law(jnp.array([0.0, 1.0]), PowerLaw()).tolist()
    [1.0, 5.0]
    """
    mass = jnp.cumsum(jnp.arange(1.0, len(law.strengths) + 1) ** -law.exponent)
    passed = (quantiles[..., None] > mass[:-1] / mass[-1]).sum(axis=-1)
    return jnp.array(law.strengths, jnp.float32)[passed]


class Offspring(NamedTuple):
    """How to make the gene in each slot. The arrays' first axis is of slots."""

    parents: Array  # [genes, 2]
    mix: Array  # [genes, gene size]: the second parent's share of each number
    mutation: Array  # [genes, gene size]
    is_child: Array

    @classmethod
    def unchanged(cls, population: int, gene_size: int) -> "Offspring":
        same, zeros = Lineage.unchanged(population), jnp.zeros((population, gene_size), jnp.float32)
        return cls(same.parents, zeros, zeros, same.replaced)


def breed(fitness: Array, draws: Draws, evolution: Evolution) -> Offspring:
    """One island's selection. Survivors keep their slots, and children take the others."""
    population, gene_size = draws.mutation.shape
    counts = sizes(evolution, population)
    order = ranking(fitness)
    survivors, children = order[-counts.survivors :], population - counts.survivors

    # In rank order: the children first, and the elites last.
    couples = survivors[jnp.stack(parents(draws.tournaments, counts.tournament), axis=1)]
    couples = jnp.concatenate([couples, jnp.tile(survivors[:, None], 2)])
    mix = jax.nn.sigmoid(draws.crossover) if evolution.crossover == "random" else 0.5
    mix = jnp.zeros((population, gene_size), jnp.float32).at[:children].set(mix)
    mutation = evolution.mutation * draws.mutation
    if evolution.power_law is not None:
        mutation *= power_law(ndtr(draws.strength), evolution.power_law)[:, None]
    rank = jnp.arange(population)
    mutation = jnp.where(rank[:, None] < population - counts.elites, mutation, 0.0)
    ranked = Offspring(couples, mix, mutation, rank < children)
    return jax.tree.map(lambda x: x[jnp.argsort(order)], ranked)


def firefly_step(genes: Array, fitness: Array, firefly: Firefly) -> Array:
    """xᵢ + Σⱼ βᵢⱼ(xⱼ − xᵢ) over the fitter j, with the βs scaled down where they sum above 1.

    >>> firefly_step(jnp.array([[0.0], [4.0]]), jnp.arange(2.0), Firefly(absorption=0)).tolist()
    [[4.0], [4.0]]
    """
    offsets = genes - genes[:, None]
    distances = jnp.square(offsets).sum(axis=-1) / jnp.square(norm(genes)).mean()
    fitter = comparable(fitness) > comparable(fitness)[:, None]
    pulls = jnp.where(fitter, firefly.attraction * jnp.exp(-firefly.absorption * distances), 0.0)
    pulls /= jnp.maximum(pulls.sum(axis=1, keepdims=True), 1)  # or a crowd would overshoot
    return genes + (pulls[..., None] * offsets).sum(axis=1)


def migration_sources(fitness: Array, draws: Array, evolution: Evolution) -> Array:
    """For each slot, the one that its gene comes from. An island's elites and best stay on it."""
    counts = sizes(evolution, fitness.shape[1])
    movable = ranking(fitness)[:, : -max(counts.elites, 1)]
    leaving = jnp.argsort(draws[:, : movable.shape[1]])[:, : counts.migrants]
    places = jnp.arange(len(fitness))[:, None], jnp.take_along_axis(movable, leaving, axis=1)
    slots = jnp.arange(fitness.size).reshape(fitness.shape)
    return slots.at[places].set(jnp.roll(slots[places], 1, axis=0)).ravel()


def select(
    key: Array, genes: Array, fitness: Array, evolution: Evolution, migration: ArrayLike = False
) -> tuple[Array, Lineage]:
    """Renew each island whose trigger fires. If any does, and `migration` is due, then migrate.

    Returns the genes, [population, size], and where each comes from.

    >>> _, lineage = select(jax.random.key(0), jnp.eye(3), jnp.arange(3.0), Evolution())
    >>> lineage.parents.tolist(), lineage.replaced.tolist()
    ([[2, 1], [1, 1], [2, 2]], [True, False, False])
    """
    chex.assert_shape(fitness, genes.shape[:1])
    chex.assert_is_divisible(len(genes), evolution.islands)

    def renew(island: Array, fitness: Array, draws: Draws, first_slot: Array) -> Any:
        fired, offspring = should_select(fitness, evolution), Offspring.unchanged(*island.shape)
        if evolution.firefly is None:
            offspring = where(fired, breed(fitness, draws, evolution), offspring)
        else:
            island = jnp.where(fired, firefly_step(island, fitness, evolution.firefly), island)
        return island, offspring._replace(parents=first_slot + offspring.parents), fired

    draws, slots = draw(key, evolution, *genes.shape), jnp.arange(len(genes))
    islands, fitness, by_island = split_axis((genes, fitness, slots), (evolution.islands, -1))
    islands, offspring, fired = jax.vmap(renew)(islands, fitness, draws, by_island[:, 0])
    genes, offspring = merge_axes((islands, offspring))
    replaced = offspring.is_child
    if evolution.islands > 1:
        sources = migration_sources(fitness, draws.migration, evolution)
        sources = jnp.where(fired.any() & migration, sources, slots)
        offspring = jax.tree.map(lambda x: x[sources], offspring)
        replaced = offspring.is_child | (sources != slots)

    lineage = Lineage(offspring.parents, offspring.mix.mean(axis=1), replaced, fired.any())
    # In the genes themselves each number has a share of its own.
    return lineage._replace(mix=offspring.mix).inherit(genes) + offspring.mutation, lineage


def genetic_step(
    key: Array, genes: Array, fitness: Array, evolution: Evolution, migration: ArrayLike = False
) -> tuple[Array, Array]:
    """The genes that `select` gives, and whether any island's trigger fired.

    >>> genes, fired = genetic_step(jax.random.key(0), jnp.eye(3), jnp.arange(3.0), Evolution())
    >>> genes[2].tolist(), bool(fired)
    ([0.0, 0.0, 1.0], True)
    """
    genes, lineage = select(key, genes, fitness, evolution, migration)
    return genes, lineage.selected


def spread_loss(genes: Array, islands: int = 1) -> Array:
    """The mean of exp(−distance) over distinct pairs on the same island.

    >>> round(float(spread_loss(jnp.array([[0.0], [1.0]]))), 3)
    0.368
    """
    genes = genes.reshape(islands, -1, genes.shape[-1])
    first, second = jnp.triu_indices(genes.shape[1], k=1)
    return jnp.exp(-norm(genes[:, first] - genes[:, second])).mean()
