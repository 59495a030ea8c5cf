import jax
import numpy as np
import pytest

import epo_jax
from tests.helpers import assert_finite, tiny, train
from tests.probes import Aim, Nested, Probe

PROBE = Probe()
START, LATER = np.zeros(1), np.ones(1)


def values(settings, **params):
    config = tiny(PROBE, 300, gamma=0.8, learning_rate=0.01, env_params=params, **settings)
    policy = train(config).policy
    return policy.value(START), policy.value(LATER)


@pytest.mark.parametrize("settings", [{}, {"value_loss": "mse", "critic_ema": 0.9}], ids=str)
class TestValues:
    @pytest.mark.parametrize("reward", [1, -7000])
    def test_a_reward_that_only_truncates_is_worth_its_whole_series(self, settings, reward):
        found = values(settings, first_reward=reward, later_reward=reward)
        np.testing.assert_allclose(found, reward / (1 - 0.8), rtol=0.02)

    def test_a_reward_that_terminates_is_worth_itself(self, settings):
        assert values(settings, first_reward=3, terminate_at=1)[0] == pytest.approx(3, rel=0.02)

    def test_termination_wins_over_a_truncation_on_the_same_step(self, settings):
        found = values(settings, terminate_at=2, max_steps_in_episode=2)
        np.testing.assert_allclose(found, [1.8, 1], rtol=0.03)

    def test_the_bootstrap_reads_the_observation_before_the_reset(self, settings):
        # Reading the one after it would bring the first step's penalty into every value.
        found = values(settings, first_reward=-4, later_reward=1)
        np.testing.assert_allclose(found, [-4 + 0.8 * 5, 5], atol=0.15)


def test_without_bootstrapping_a_time_limit_ends_the_value():
    found = values({"bootstrap_truncated": False, "num_genes": 1}, max_steps_in_episode=2)
    np.testing.assert_allclose(found, [1.8, 1], rtol=0.03)


def test_stock_tasks_whose_limit_is_their_horizon_end_there():
    config = tiny("BernoulliBandit-misc", 30, env_params={"max_steps_in_episode": 4})
    assert 3 < train(config).policy.value_range.high < 6  # four steps pay 4 at most


def test_no_reward_at_all_is_worth_nothing():
    np.testing.assert_allclose(values({}, first_reward=0, later_reward=0), 0, atol=1e-20)


def test_a_critic_that_does_not_learn_cannot_run_the_value_range_away():
    config = tiny(PROBE, 300, gamma=0.8, learning_rate=0, value_loss="mse", critic_ema=0.9)
    assert train(config).policy.value_range.high <= 5.001


def test_one_gene_has_no_gene_layers():
    config = tiny(PROBE, num_genes=1, num_envs=1, rollout_length=4, policy_loss="hpo")
    result = train(config)
    assert_finite((result.policy.params, result.metrics))
    assert result.policy.genes is None
    assert not [name for name in result.policy.params["actor"]["torso"] if "layer" not in name]


def test_nested_observations_are_read():
    policy = train(tiny(Nested(), 60, learning_rate=0.01)).policy
    assert epo_jax.evaluate(policy, jax.random.key(0)).mean() == 1
    one = {"image": np.ones((2, 2)), "parts": (0.0, 2)}
    batch = {"image": np.ones((3, 2, 2)), "parts": [np.zeros(3), [2, 0, 1]]}
    assert policy.act(one)[0] == 2
    assert policy.act(batch)[0].tolist() == [2, 0, 1]


@pytest.mark.parametrize("head", ["gaussian", "beta"])
def test_continuous_actions_are_in_the_environments_units(head):
    env = Aim()
    config = tiny(env, 150, continuous_head=head, learning_rate=0.01, entropy_weight=0)
    policy = train(config).policy
    np.testing.assert_allclose(policy.act(START)[0], [12, -0.5], atol=0.25)
    hot = policy.replace(agent=policy.agent.replace(temperature=1e3))
    sampled, _ = hot.act(np.zeros((999, 1)), key=jax.random.key(0))
    assert (sampled >= np.array([4, -1])).all() and (sampled <= np.array([14, 1])).all()
    assert sampled.std(axis=0).min() > 0.1

    # With nothing learnt, ratios stay 1 only if learning uses the rollout's temperature.
    for temperature in (0.3, 0.0):
        frozen = tiny(env, continuous_head=head, learning_rate=0, temperature=temperature)
        result = train(frozen)
        assert_finite(result.policy.params)
        np.testing.assert_allclose(result.metrics["kl"], 0, atol=1e-6)
    greedy, _ = result.policy.act(START)
    np.testing.assert_array_equal(result.policy.act(START, key=jax.random.key(0))[0], greedy)
