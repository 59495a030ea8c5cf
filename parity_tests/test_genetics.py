from unittest import mock

import jax
import numpy as np
import pytest
import torch
from evolutionary_policy_optimization import epo

from epo_jax import Evolution
from epo_jax.ops import genetics
from parity_tests.helpers import normal, tensor


@pytest.mark.parametrize(
    ("population", "size", "survivors", "tournament", "elites"),
    [(32, 32, 0.25, 0.25, 0.1), (128, 7, 0.25, 0.25, 0.1), (10, 3, 0.6, 0.7, 0.0)],
)
def test_genetic_step_on_the_same_draws(population, size, survivors, tournament, elites, agree):
    evolution = Evolution(survivors=survivors, tournament=tournament, elites=elites, mutation=0.7)
    genes, fitness, key = normal(0, population, size), 10 * normal(1, population), jax.random.key(0)
    ours, fired = jax.jit(genetics.genetic_step)(key, genes, fitness, evolution)

    pool = epo.LatentGenePool(
        population,
        size,
        frac_natural_selected=survivors,
        frac_tournaments=tournament,
        frac_elitism=elites,
        mutation_strength=0.7,
        apply_genetic_algorithm_every=1,
        init_latent_fn=lambda _: tensor(genes),
    )
    draws = jax.jit(genetics.draw, static_argnums=(2, 3))(key, evolution, population, size)
    mutated = population - pool.num_elites
    later = [tensor(draws.crossover), tensor(draws.mutation)[:, :mutated]]
    with (
        mock.patch("torch.randn", return_value=tensor(draws.tournaments)),
        mock.patch("torch.randn_like", side_effect=later),
    ):
        expected_fired, expected = pool.genetic_algorithm_step(tensor(fitness))

    assert fired and expected_fired
    # The reference reorders its pool by fitness; ours keeps the survivors' slots.
    agree("genetic step", "outputs", list(np.asarray(ours)[np.argsort(fitness)]), list(expected))


@pytest.mark.parametrize("population", [2, 7, 8])
def test_trigger(population):
    fitness = 5 * normal(0, 2000, 1) + normal(1, 2000, population) * normal(2, 2000, 1)
    ours = jax.jit(jax.vmap(genetics.should_select, (0, None)))(fitness, Evolution(min_spread=1))
    expected = epo.ShouldRunGeneticAlgorithm()(torch.tensor(fitness))
    assert 0.05 < expected.float().mean() < 0.95
    np.testing.assert_array_equal(ours, expected)
