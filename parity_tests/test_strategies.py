"""Evolution strategies against estorch, on the same noise."""

from importlib.metadata import version
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from jax.flatten_util import ravel_pytree

from benchmarks.speed.estorch_es import load_estorch
from epo_jax import ESConfig, Network
from epo_jax.algorithms import ES
from epo_jax.algorithms.es import generation
from epo_jax.ops import strategies
from parity_tests.helpers import normal, tensor

estorch = load_estorch()
CLASSES = {"es": estorch.ES, "ns": estorch.NS_ES, "nsr": estorch.NSR_ES, "nsra": estorch.NSRA_ES}


def theirs(variant, **options):
    agent = mock.Mock(**{"rollout.return_value": (0.0, np.zeros(2))})
    return CLASSES[variant](
        lambda: torch.nn.Linear(1, 1), lambda: agent, torch.optim.Adam, 20, sigma=0.1, **options
    )


def test_ranks(agree):
    assert version("estorch") == "1.0.6"
    scores = normal(0, 64)
    agree("ES ranks", "outputs", strategies.utilities(scores), estorch.rank_transformation(scores))


@pytest.mark.parametrize("variant", CLASSES)
def test_gradients(variant, agree):
    config = ESConfig(
        env="CartPole-v1", variant=variant, population=20, slice_size=8, actor=Network(width=4)
    )
    plan, key = ES.create(config, 1, 2**32), jax.random.key(0)
    returns, novelties = normal(0, 2, 10, 2)

    @jax.jit
    def ours():
        state = plan.init(np.zeros(2, np.uint32))
        weight = 0.35 if variant == "nsra" else state.shared.reward_weight
        weights = strategies.pair_weights(returns, None if variant == "es" else novelties, weight)
        ascent, _ = ravel_pytree(generation.direction(plan, state.policy, key, weights))
        slices = [
            generation.perturbations(plan, key, i, len(ascent))[1] for i in range(plan.slices)
        ]
        return ascent, jax.numpy.concatenate(slices)[:10]

    ascent, z = ours()
    peer = theirs(variant)
    peer.weight = 0.35
    scores = np.stack([returns.T.ravel(), novelties.T.ravel()], axis=1)
    peer.population_returns = scores[:, :1] if variant == "es" else scores
    expected = peer._calculate_grad(0.1 * torch.cat([tensor(z), -tensor(z)])).clamp(-1, 1)
    agree("ES direction", "outputs", ascent, expected)


@pytest.mark.parametrize("filled", [3, 40])
def test_novelty_up_to_its_normalisation(filled, agree):
    behaviors, archive = normal(0, 6, 4), normal(1, 50, 4)
    peer = theirs("ns")
    expected = np.array([peer._calculate_novelty(b, archive[:filled]) for b in behaviors])
    expected *= np.linalg.norm(archive[:filled]) / min(filled, 10)
    agree("novelty", "outputs", strategies.novelty(behaviors, archive, filled, 10), expected)


def test_nsra_weight_over_a_long_run(agree):
    time = np.arange(3000)
    rewards = normal(0, 3000) + np.float32(np.maximum(time - 2400, 0) / 9)
    peer, expected = theirs("nsra", min_weight=0.1), []
    for reward in rewards:
        peer.agent.rollout.return_value = reward, None
        peer._after_optimize(peer.target)
        expected.append(peer.weight)

    def step(state, improved):
        state = strategies.adapt_weight(*state, improved, 0.05, 50, 0.1)
        return state, state[0]

    improved = rewards > np.maximum.accumulate(np.append(-np.inf, rewards))[:-1]
    assert min(expected) == 0.1 and expected[-1] == 1
    agree("NSRA weight", "outputs", jax.lax.scan(step, (1.0, 0), improved)[1], np.array(expected))
