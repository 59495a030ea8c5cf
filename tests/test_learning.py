import jax
import numpy as np
import pytest

import epo_jax
from benchmarks.rescaled import Rescaled
from epo_jax import Config
from tests.helpers import assert_finite, tiny, train

CARTPOLE = Rescaled("CartPole-v1")


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.0), (1e3, 0.0), (1e-3, 0.0), (1.0, 1e3)])
@pytest.mark.optimized
def test_the_defaults_solve_cartpole_at_any_scale(scale, shift):
    params = {"reward_scale": scale, "observation_shift": shift}
    result = train(Config(env=CARTPOLE, env_params=params, total_steps=120_000))
    assert result.metrics["fitness"].shape[1] >= 8
    assert epo_jax.evaluate(result.policy, jax.random.key(1)).mean() >= 475 * scale


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        ("FrozenLake-misc", {"max_grad_norm": None, "same_starts": False}),
        ("DeepSea-bsuite", {"env_kwargs": {"size": 4}, "evolution": None}),
        ("PointRobot-misc", {"schedule": "cosine", "normalize_observations": False}),
        ("Breakout-MinAtar", {"num_genes": 2, "normalize_advantages": False}),
    ],
)
def test_other_environments_and_options_train(env, changes):
    result = train(tiny(env, **changes))
    assert_finite(result.policy.params)
    assert np.all(result.metrics["value_loss"] > 0)
