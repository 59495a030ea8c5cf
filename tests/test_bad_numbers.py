"""Glitches, NaNs, and numbers that are rare but real."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import epo_jax
from benchmarks.rescaled import Rescaled
from epo_jax import Config, ESConfig, NonFiniteError
from tests.helpers import SMALL, assert_finite, tiny, train
from tests.probes import Aim, Probe, State

KEY = jax.random.key(1)
CARTPOLE = Rescaled("CartPole-v1")
ES = ESConfig(env=CARTPOLE, actor=SMALL, population=32, generations=50)
GLITCHES = [
    {"observation_glitch": 1e9},
    pytest.param({"observation_glitch": -1e3}, marks=pytest.mark.slow),
    {"reward_glitch": -1e9},
    pytest.param({"reward_glitch": 1e6}, marks=pytest.mark.slow),
]


def calm_return(policy):
    params = policy.env.params.replace(glitch_rate=jnp.float32(0))
    return epo_jax.evaluate(policy.replace(env=policy.env.replace(params=params)), KEY).mean()


@pytest.mark.parametrize("glitch", GLITCHES, ids=str)
@pytest.mark.optimized
@pytest.mark.slow
def test_the_defaults_learn_through_glitches(glitch):
    result = train(Config(env=CARTPOLE, env_params=glitch, total_steps=400_000))
    assert min(calm_return(result.policy), calm_return(result.best_policy)) >= 475
    assert result.policy.observation_moments.variance.max() < 2
    assert result.metrics["value_low"].min() > -20 and result.metrics["value_high"].max() < 200


@pytest.mark.parametrize("glitch", GLITCHES, ids=str)
@pytest.mark.slow
def test_evolution_strategies_learn_through_glitches(glitch):
    result = train(dataclasses.replace(ES, env_params=glitch | {"glitch_rate": 1e-4}))
    assert calm_return(result.policy) >= 475 and result.metrics["best_return"][-1] <= 500
    assert result.policy.observation_moments.variance.max() < 3


@struct.dataclass
class Odds:
    safe: float = 0.0  # what action 0 pays
    risky: float = 0.0  # and action 1,
    chance: float = 0.0  # which this often also pays
    prize: float = 0.0
    fault: float = 0.0  # how often a reading is
    reading: float = 0.0  # off by this
    at_reset: float = 0.0  # and how often a first one is
    ends: bool = False  # whether that ends the episode
    max_steps_in_episode: int = 8


class Lottery(Probe):
    """Shows uniform noise, and a lamp that is lit in one step of 500."""

    @property
    def default_params(self):
        return Odds()

    def reset_env(self, key, params):
        off = jax.random.uniform(jax.random.fold_in(key, 1)) < params.at_reset
        return self.read(key) + jnp.where(off, params.reading, 0), State(time=0, start=0.0)

    def step_env(self, key, state, action, params):
        won, off = jax.random.uniform(jax.random.fold_in(key, 1), (2,))
        risky = params.risky + jnp.where(won < params.chance, params.prize, 0)
        observation = self.read(key) + jnp.where(off < params.fault, params.reading, 0)
        reward, done = jnp.where(action, risky, params.safe), params.ends & (off < params.fault)
        return observation, state.replace(time=state.time + 1), reward, done, {}

    def read(self, key):
        noise, lamp = jax.random.uniform(key, (2,))
        return jnp.array([noise, lamp < 0.002])


LOTTERY = Lottery()
PLAY = Config(env=LOTTERY, actor=SMALL, critic=SMALL, gamma=0.5, total_steps=200_000)


def odds(config=PLAY, **params):
    params = {name: x if isinstance(x, bool) else float(x) for name, x in params.items()}
    return dataclasses.replace(config, env_params=params)


def choice(result):
    return result.policy.act([0.5, 0.0])[0]


@pytest.mark.parametrize(
    ("params", "best"),
    [
        ({"safe": 1, "chance": 1e-2, "prize": 1e4}, 1),
        ({"risky": 1, "chance": 1e-2, "prize": -1e4}, 0),
        ({"safe": 1, "chance": 1e-5, "prize": 1e9}, 0),
        ({"risky": 1, "chance": 1e-5, "prize": -1e9}, 1),
    ],
    ids=["a prize", "a disaster", "a glitch up", "a glitch down"],
)
@pytest.mark.slow
def test_a_large_reward_counts_if_it_recurs(params, best):
    assert choice(train(odds(**params))) == best


@pytest.mark.optimized
@pytest.mark.slow
def test_a_treasure_is_learnt_from_its_first_sighting():
    sea = Config(env="DeepSea-bsuite", actor=SMALL, critic=SMALL, total_steps=1e5)
    assert sum(epo_jax.evaluate(train(sea, seed).policy, KEY).mean() > 0.9 for seed in range(6)) > 3


@pytest.mark.slow
def test_a_range_that_an_outlier_has_set_comes_back():
    wide = train(odds(dataclasses.replace(PLAY, total_steps=20_000), safe=1e6, risky=1e6)).policy
    wide.params["critic"]["head"]["bias"] = np.float32(np.arange(64) == 6) * 20  # values near 0
    result = train(odds(dataclasses.replace(PLAY, total_steps=400_000), risky=1), init=wide)
    assert result.metrics["value_high"][0] > 1e6 > 3 > result.metrics["value_high"][-1]
    assert result.policy.value([0.5, 0.0]) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("where", [{"fault": 3e-4}, {"at_reset": 3e-4}], ids=str)
def test_statistics_skip_glitches_from_the_start_and_keep_a_rare_feature(where):
    # Genes stay asleep, or fruitless exploring would take its steps' statistics away with it.
    brief = dataclasses.replace(PLAY, total_steps=40_000, traits=epo_jax.Traits(until=0))
    for seed in range(4):
        moments = train(odds(brief, reading=1e9, **where), seed).policy.observation_moments
        assert moments.variance[0] == pytest.approx(1 / 12, rel=0.9)
        assert 1e-3 < moments.variance[1] < 2e-2


@pytest.mark.parametrize(
    "params",
    [
        {"fault": 0.01, "reading": np.nan, "ends": True},
        {"fault": 0.01, "reading": np.inf},
        {"at_reset": 0.1, "reading": np.nan},
        {"chance": 0.01, "prize": np.nan},
    ],
    ids=str,
)
def test_a_nan_costs_one_episode_and_is_counted(params):
    with pytest.warns(UserWarning, match="lost_episodes"):
        result = train(odds(safe=1, risky=2, **params))
    assert_finite(
        (result.policy.params, result.policy.observation_moments, result.metrics["fitness"][-1])
    )
    assert choice(result) == 1 and result.metrics["episode_return"][-1] > 15
    assert result.metrics["lost_episodes"][-10:].mean() == pytest.approx(48, rel=0.35)
    with pytest.warns(UserWarning, match="cut short by a NaN"):
        assert 8 < epo_jax.evaluate(result.policy, KEY).mean() < 16


@pytest.mark.parametrize("config", [PLAY, dataclasses.replace(ES, env=LOTTERY)], ids=["epo", "es"])
@pytest.mark.parametrize(
    ("params", "source"),
    [
        ({"fault": 1, "reading": np.nan, "ends": True}, "an observation"),
        ({"at_reset": 1, "reading": np.nan}, "an observation"),
        ({"safe": np.nan, "risky": np.nan}, "a reward"),
    ],
)
def test_a_run_with_nothing_but_nan_stops(config, params, source):
    with pytest.raises(NonFiniteError, match=f"Generation 1 .* {source}"):
        train(odds(config, **params))


def test_a_policy_with_nan_weights_scores_nan():
    policy = train(odds(safe=1, risky=1)).policy
    policy.params["actor"]["head"]["bias"] = np.float32([np.nan, 0])
    with warnings.catch_warnings(action="error"):
        assert np.isnan(epo_jax.evaluate(policy, KEY)).all()


def test_without_a_reward_a_gaussian_stays_about_as_wide_as_its_bounds():
    class Silent(Aim):
        def step_env(self, *arguments):
            observation, state, *_ = super().step_env(*arguments)
            return observation, state, 0.0, True, {}

    entropy = train(tiny(Silent(), 200, learning_rate=0.05)).metrics["entropy"]
    assert np.exp(entropy[-1] / 2 - 1.41894) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("length", [1, 8])
def test_minibatches_of_one_row_learn(length):
    config = dataclasses.replace(PLAY, num_genes=1, num_envs=1, rollout_length=length)
    result = train(odds(dataclasses.replace(config, total_steps=3000), risky=1))
    assert result.metrics["episode_return"][-100:].mean() > 7
