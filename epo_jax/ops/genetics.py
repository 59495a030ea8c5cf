"""The genetic algorithm: selection, tournaments, crossover, mutation and elitism."""

from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.ops.randomness import noise
from epo_jax.settings import STATIC, Count, Fraction, NonNegative, Settings

Share = Annotated[Fraction, STATIC]


class Evolution(Settings):
    """When genes are selected, and how the pool is refilled."""

    every: Count = 2
    """The fewest generations from one selection to the next."""
    spread: NonNegative = 0.25
    """Select when best − worst fitness exceeds this share of |median|, plus `min_spread`."""
    min_spread: NonNegative = 0.0
    """The trigger's constant term, in reward units."""
    survivors: Share = 0.25
    """The share of genes that survive: at least two, and never all."""
    tournament: Share = 0.25
    """The share of survivors, at least two, drawn for each child. The best two are its parents."""
    elites: Share = 0.1
    """The share of genes that survive unmutated: at least one, unless this is 0."""
    mutation: NonNegative = 1.0
    """The deviation of the Gaussian noise added to every gene but the elites."""


class Sizes(NamedTuple):
    """An `Evolution`'s shares as numbers of genes."""

    survivors: int
    tournament: int
    elites: int


def sizes(evolution: Evolution, population: int) -> Sizes:
    elites = max(int(evolution.elites * population), evolution.elites > 0)
    survivors = min(max(int(evolution.survivors * population), elites, 2), population - 1)
    tournament = min(max(int(evolution.tournament * survivors), 2), survivors)
    return Sizes(survivors, tournament, min(elites, survivors))


class Draws(NamedTuple):
    """The standard normal numbers that one `breed` uses."""

    tournaments: Array  # [children, survivors]: a child's lowest draws enter its tournament
    crossover: Array  # [children, gene size]
    mutation: Array  # [population, gene size]


def draw(key: Array, evolution: Evolution, population: int, gene_size: int) -> Draws:
    survivors = sizes(evolution, population).survivors
    children = population - survivors
    # One call: each compiles a generator of its own.
    drawn = noise(jax.random.normal, key, (population, survivors + 2 * gene_size))
    tournaments, crossover, mutation = jnp.split(drawn, [survivors, survivors + gene_size], axis=1)
    return Draws(tournaments[:children], crossover[:children], mutation)


def ranking(fitness: Array) -> Array:
    """Slots from the least fit to the fittest. A fitness that is not finite ranks last.

    >>> ranking(jnp.array([2.0, jnp.nan, 1.0])).tolist()
    [1, 2, 0]
    """
    return jnp.argsort(jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf))


def should_select(fitness: Array, evolution: Evolution) -> Array:
    """max − min > spread·|median| + min_spread, or some but not all of the genes have failed.

    >>> bool(should_select(jnp.array([10.0, 11.0]), Evolution()))
    False
    """
    ranked = fitness[ranking(fitness)]
    worst, median, best = ranked[0], ranked[(len(ranked) - 1) // 2], ranked[-1]
    wide = best - worst > evolution.spread * jnp.abs(median) + evolution.min_spread
    return jnp.isfinite(best) & (wide | ~jnp.isfinite(worst))


def breed(genes: Array, fitness: Array, draws: Draws, evolution: Evolution) -> Array:
    """The next pool. Survivors keep their slots, and children take the others."""
    chex.assert_shape(fitness, genes.shape[:1])
    population = len(genes)
    counts = sizes(evolution, population)
    order = ranking(fitness)
    survivors = genes[order[-counts.survivors :]]

    # Survivors are in rank order, so a tournament's winners are its highest indices.
    entrants = jnp.sort(jnp.argsort(draws.tournaments)[:, : counts.tournament])
    winners = survivors[entrants[:, -2:]]
    first, second = winners[:, -1], winners[:, 0]
    children = first + jax.nn.sigmoid(draws.crossover) * (second - first)

    pool = jnp.concatenate([children, survivors])
    is_elite = jnp.arange(population) >= population - counts.elites
    pool = jnp.where(is_elite[:, None], pool, pool + evolution.mutation * draws.mutation)
    return pool[jnp.argsort(order)]


def genetic_step(
    key: Array, genes: Array, fitness: Array, evolution: Evolution
) -> tuple[Array, Array]:
    """Breed if the trigger fires. Returns the genes, [population, size], and whether it fired.

    >>> genes, fired = genetic_step(jax.random.key(0), jnp.eye(3), jnp.arange(3.0), Evolution())
    >>> genes[2].tolist(), bool(fired)
    ([0.0, 0.0, 1.0], True)
    """
    fired = should_select(fitness, evolution)
    bred = breed(genes, fitness, draw(key, evolution, *genes.shape), evolution)
    return jnp.where(fired, bred, genes), fired
