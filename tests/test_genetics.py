import jax
import numpy as np
import pytest

from epo_jax import Evolution, Firefly, PowerLaw
from epo_jax.ops import genetics, weight_space

KEY = jax.random.key(0)
STEP = jax.jit(jax.vmap(genetics.genetic_step, (0, 0, 0, None, None)))
POOLS = [(2, 1), (3, 1), (4, 2), (9, 3), (32, 16), (34, 1)]


def random_pools(population, cases=200):
    """Fitness has many ties, and in half of the cases some that is not finite."""
    rng = np.random.default_rng(population)
    fitness = rng.integers(-2, 3, (cases, population)).astype(np.float32)
    fitness[::2] += rng.choice([0, 0, 0, np.nan, np.inf, -np.inf], fitness[::2].shape)
    fitness[0], fitness[1] = np.nan, 1
    return (
        jax.random.split(KEY, cases),
        np.float32(rng.normal(size=(cases, population, 3))),
        fitness,
    )


@pytest.mark.parametrize(("population", "islands"), POOLS)
def test_properties_of_any_pool(population, islands):
    evolution = Evolution(islands=islands, power_law=PowerLaw() if population % 2 else None)
    keys, genes, fitness = random_pools(population)
    (bred, fired), (moved, _) = (
        STEP(keys, genes, fitness, evolution, due) for due in (False, True)
    )
    genes, bred, moved = (
        np.reshape(np.asarray(x), (len(keys), islands, -1, 3)) for x in (genes, bred, moved)
    )
    scores = np.where(np.isfinite(fitness), fitness, -np.inf).reshape(genes.shape[:3])
    counts = genetics.sizes(evolution, population // islands)
    kept, best, worst = (bred == genes).all(axis=-1), scores.max(axis=-1), scores.min(axis=-1)
    renewed = ~kept.all(axis=-1)

    assert np.isfinite(moved).all()
    np.testing.assert_array_equal(renewed.any(axis=1), fired)
    assert not renewed[best == worst].any()
    assert renewed[np.isfinite(best) & ~np.isfinite(worst)].all()
    # Exactly the elites come through, and no gene that was replaced was fitter.
    assert (kept[renewed].sum(axis=-1) == counts.elites).all()
    lowest_kept = np.where(kept, scores, np.inf).min(axis=-1)
    assert (lowest_kept >= np.where(kept, -np.inf, scores).max(axis=-1)).all()

    arrived = (moved != bred).any(axis=-1)
    expected = np.where(fired, counts.migrants if islands > 1 else 0, 0)
    np.testing.assert_array_equal(arrived.sum(axis=-1).T, np.tile(expected, (islands, 1)))
    assert not (arrived & kept)[renewed].any()
    for case in np.flatnonzero(expected):
        left, came = (
            np.sort(x[case, ..., 0][arrived[case]].reshape(islands, -1)) for x in (bred, moved)
        )
        np.testing.assert_array_equal(came, np.roll(left, 1, axis=0))


@pytest.mark.parametrize(("population", "islands"), [(8, 1), (12, 3)])
def test_whatever_belongs_to_a_gene_follows_it_by_the_lineage(population, islands):
    evolution = Evolution(islands=islands, survivors=0.5, crossover="average", mutation=0)
    keys, genes, fitness = random_pools(population, cases=20)

    @jax.jit
    @jax.vmap
    def follow(key, genes, fitness):
        bred, lineage = genetics.select(key, genes, fitness, evolution, True)
        return bred, lineage, lineage.inherit((2 * genes[:, 0], np.arange(population)))

    bred, lineage, (traits, labels) = follow(keys, genes, fitness)
    np.testing.assert_allclose(traits, 2 * bred[..., 0], atol=1e-6)
    np.testing.assert_array_equal(labels, lineage.parents[..., 0])
    np.testing.assert_array_equal(lineage.replaced, (bred != genes).any(axis=-1))
    assert 0.2 < lineage.replaced.mean() < 0.8


def test_migrants_are_a_share_of_the_island_and_not_of_the_pool():
    assert genetics.sizes(Evolution(islands=16), 32).migrants == 2


def test_each_gene_draws_its_own_strength_from_the_power_law():
    evolution = Evolution(power_law=PowerLaw(exponent=1.5, strengths=(1, 3, 9, 27)), elites=0)
    zeros, fitness = np.zeros((20, 500, 400), np.float32), np.tile(np.arange(500.0), (20, 1))
    bred, _ = STEP(jax.random.split(KEY, 20), zeros, fitness, evolution, False)
    ranks = np.round(np.log(np.std(bred, axis=-1)) / np.log(3)).astype(int)
    expected = np.arange(1, 5) ** -1.5
    np.testing.assert_allclose(
        np.bincount(ranks.ravel()) / ranks.size, expected / expected.sum(), atol=0.015
    )
    assert all(len(set(row)) == 4 for row in ranks)


def test_fireflies_draw_nearer_to_the_brightest_at_the_default_gene_size():
    genes = np.float32(np.random.default_rng(0).normal(size=(64, 32)))
    fitness = np.append(np.nan, np.arange(63.0))
    moved, _ = jax.jit(genetics.genetic_step)(KEY, genes, fitness, Evolution(firefly=Firefly()))
    before, after = (np.linalg.norm(x - genes[-1], axis=1) for x in (genes, moved))
    assert after[-1] == 0 and (after[:-1] < 0.95 * before[:-1]).all()


def test_weight_space_tournaments_draw_from_all_survivors():
    children = weight_space.evolve_weights(KEY, np.eye(200, dtype=np.float32), -np.arange(200.0), 9)
    np.testing.assert_array_equal(children[:9], np.eye(200)[:9])
    assert np.flatnonzero(children[9:].sum(axis=0)).tolist() == list(range(9))
    with pytest.raises(ValueError, match="tournament=10"):
        weight_space.evolve_weights(KEY, np.eye(200), np.arange(200.0), 9, tournament=10)
