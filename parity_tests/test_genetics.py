from unittest import mock

import jax
import numpy as np
import pytest
import torch
from evolutionary_policy_optimization import epo, experimental

from epo_jax import Evolution, Firefly, PowerLaw
from epo_jax.ops import genetics, weight_space
from epo_jax.ops.linalg import unit
from epo_jax.ops.randomness import noise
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


def torch_pool(genes, **options):
    shares = {"frac_natural_selected": 0.5, "frac_tournaments": 0.6}
    return epo.LatentGenePool(
        *genes.shape, init_latent_fn=lambda _: tensor(genes), **shares | options
    )


def test_islands_migration_averaging_and_the_sphere(agree):
    evolution = Evolution(
        islands=3, survivors=0.5, tournament=0.6, migrants=0.25, crossover="average"
    )
    genes, fitness, key = np.array(unit(normal(0, 30, 5))), 10 * normal(1, 30), jax.random.key(0)
    step = jax.jit(genetics.genetic_step)
    home, moved = (unit(step(key, genes, fitness, evolution, due)[0]) for due in (False, True))
    order = np.argsort(fitness.reshape(3, 10))
    left = np.take_along_axis((home != moved).any(axis=1).reshape(3, 10), order, axis=1)[:, :9]

    pool = torch_pool(
        genes, num_islands=3, crossover_random=False, l2norm_latent=True,
        apply_genetic_algorithm_every=1,
    )  # fmt: skip
    pool.num_migrate = 2  # of one island's 9 non-elites, where it counts the whole pool's
    draws = genetics.draw(key, evolution, 30, 5)
    leaving = np.argsort(np.argsort(np.argsort(~left))).astype(np.float32)
    with (
        mock.patch("torch.randn", side_effect=[tensor(draws.tournaments), tensor(leaving)]),
        mock.patch("torch.randn_like", return_value=tensor(draws.mutation[:, :9])),
    ):
        _, expected = pool.genetic_algorithm_step(tensor(fitness), migrate=True)

    def by_island(genes):
        return [
            island[np.argsort(island[:, 0])] for island in np.reshape(np.array(genes), (3, 10, 5))
        ]

    agree("genetic step", "outputs", by_island(moved), by_island(expected.numpy()))


def test_power_law(agree):
    quantiles = torch.rand(5000)
    with mock.patch("torch.rand", return_value=quantiles):
        expected = epo.PowerLawDist(torch.linspace(1, 5, 10))((5000,))
    agree("power law", "outputs", genetics.power_law(quantiles.numpy(), PowerLaw()), expected)


def test_firefly_where_it_does_not_overshoot(agree):
    genes, fitness = normal(0, 8, 6), normal(1, 8)
    ours = genetics.firefly_step(genes, fitness, Firefly(attraction=0.3, absorption=0.8))
    gamma = 0.8 / np.square(genes).sum(axis=1).mean()
    expected = torch_pool(genes).firefly_step(tensor(fitness), 0.3, float(gamma), inplace=False)
    agree("firefly", "outputs", ours - genes, expected - tensor(genes))


def test_spread_loss(agree):
    genes = normal(0, 16, 3)
    pool = torch_pool(genes, num_islands=2, frozen_latents=False)
    # Its mean runs over all 64 entries of an island's table, of which 36 are a constant 1.
    expected = ((-pool.get_distance()).tril(-1).exp().mean() * 64 - 36) / 28
    expected.backward()
    loss, grad = jax.value_and_grad(genetics.spread_loss)(genes, 2)
    agree("spread loss", "outputs", loss, expected)
    agree("spread loss", "gradients", grad, pool.latents.grad)


def test_shrink_and_perturb(agree):
    layer, key = torch.nn.Linear(5, 1, bias=False), jax.random.key(0)
    ours = weight_space.shrink_and_perturb(key, layer.weight.detach().numpy().copy(), 0.3, 0.1)
    with mock.patch("torch.randn_like", return_value=tensor(noise(jax.random.normal, key, (1, 5)))):
        epo.shrink_and_perturb_(layer, 0.3, 0.1)
    agree("shrink and perturb", "outputs", ours, layer.weight)


@pytest.mark.parametrize("shape", [(7, 4), (3, 8), (2, 5, 5)])
def test_svd_operators(shape, agree):
    first, second, key = normal(0, *shape), normal(1, *shape), jax.random.key(0)
    ranks = tensor(noise(jax.random.normal, key, (*shape[:-2], min(shape[-2:]))))
    with mock.patch("torch.randn", return_value=ranks.reshape(-1, ranks.shape[-1])):
        expected = experimental.crossover_weights(tensor(first), tensor(second), alpha=0.4)
    agree("SVD crossover", "outputs", weight_space.svd_crossover(key, first, second, 0.4), expected)

    tall = first if shape[-2] >= shape[-1] else first.mT
    drawn = noise(jax.random.normal, key, (*shape[:-2], sum(shape[-2:]), min(shape[-2:])))
    # A singular pair's sign is arbitrary, so the noise follows whichever each library chose.
    ours, theirs = jax.numpy.linalg.svd(tall, full_matrices=False)[0], torch.svd(tensor(tall))[0]
    signs = np.sign((ours * theirs.numpy()).sum(axis=-2, keepdims=True))
    parts = map(tensor, np.split(drawn * signs, [tall.shape[-2]], axis=-2))
    with mock.patch("torch.randn_like", side_effect=parts):
        expected = experimental.mutate_weight(tensor(first), 0.2)
    agree("SVD mutation", "outputs", weight_space.svd_mutation(key, first, 0.2), expected)


def test_weight_space_step_when_the_best_two_are_the_parents(agree):
    theirs = experimental.PopulationWrapper(torch.nn.Linear(3, 2, bias=False), 7, 4, 3)
    population, fitness = theirs.pop_params["weight"].detach().numpy().copy(), normal(0, 7)
    ours = weight_space.evolve_weights(jax.random.key(0), population, fitness, 4, tournament=4)
    ours, ranked = (np.asarray(x)[np.argsort(-fitness)] for x in (ours, population))
    mix = float(((ours[-1] - ranked[0]) / (ranked[1] - ranked[0])).mean())
    with (
        torch.no_grad(),
        mock.patch.object(experimental, "uniform", return_value=mix),
        mock.patch("torch.randn", return_value=torch.arange(3.0).expand(3, 3)),
    ):
        theirs.genetic_algorithm_step_(tensor(fitness)[None])
    assert 0.25 < mix < 0.75
    agree("weight-space step", "outputs", ours, theirs.pop_params["weight"])
