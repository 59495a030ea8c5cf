"""The environments that users bring."""

import dataclasses
import multiprocessing

import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import epo_jax
from epo_jax import Config, ConfigError, ESConfig
from epo_jax.wrappers import FrameStack
from examples import lunar_lander, playground
from tests.helpers import SMALL, assert_finite, assert_same_bits, tiny, train

KEY = jax.random.key(0)


class Dials(gymnasium.Env):
    """Pays for setting two dials as it shows, and for a choice that is counted from 5."""

    observation_space = spaces.Dict(first=spaces.Discrete(2), second=spaces.Box(0, 2, (1,)))
    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Discrete(2, start=5)])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, self.time = self.np_random.integers([2, 3]), 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action) and self.time < 2
        self.time += 1
        reward = (action[0] == self.wanted).sum() + (action[1] == 6)
        info = {"ended": {"at": self.time}, "note": "text"} if self.time == 2 else {}
        return self.show(), reward, self.time == 2, False, info

    def show(self):
        return {"first": self.wanted[0], "second": np.float32(self.wanted[1:])}


@pytest.mark.slow
def test_a_gymnasium_instance_with_nested_spaces_is_learnt_on_two_devices():
    result = train(tiny(Dials(), 100, learning_rate=0.02), devices=2)
    policy = result.policy
    assert (result.metrics["info/ended/at"] == 2).all()
    assert epo_jax.evaluate(policy, KEY).mean() == 6
    (dials, choice), _ = policy.act({"first": 1, "second": [2.0]})
    assert (dials.tolist(), choice) == ([1, 2], 6)


@pytest.mark.slow
def test_other_processes_give_the_same_bits_and_end_with_the_run():
    vector = gymnasium.make_vec("CartPole-v1", 3, "sync")
    here, there = (
        train(tiny(FrameStack(vector, 2), num_genes=1, env_processes=count)) for count in (1, 2)
    )
    assert_same_bits((here.metrics, here.policy.params), (there.metrics, there.policy.params))
    assert not multiprocessing.active_children() and not here.policy.env.host.live


def test_each_environment_of_a_vector_is_played():
    makers = [lambda n=n: gymnasium.make("CartPole-v1", max_episode_steps=n) for n in (2, 3)]
    policy = train(tiny()).policy
    returns = epo_jax.evaluate(policy, KEY, env=gymnasium.vector.SyncVectorEnv(makers))
    assert set(returns.tolist()) == {2, 3}


def test_a_vector_whose_edits_would_be_lost_is_refused():
    by_hand = gymnasium.make_vec("CartPole-v1", 2)
    stepped = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2)
    for vector in (by_hand, stepped):
        assert Config(env=vector).make_env().time_limit == 500
        with pytest.raises(ConfigError, match="A factory would work"):
            Config(env=gymnasium.wrappers.vector.ClipReward(vector, 0, 0.5)).make_env()
    by_hand.gravity = 1.0
    stepped.set_attr("gravity", 1.0)
    for vector in (by_hand, stepped):
        with pytest.raises(ConfigError, match="A factory would work"):
            Config(env=vector).make_env()


@pytest.mark.slow
def test_lunar_lander_trains_resumes_and_is_filmed(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    config = dataclasses.replace(lunar_lander.CONFIG, total_steps=4096)
    train(config, run_dir=tmp_path)
    result = train(dataclasses.replace(config, total_steps=8192), run_dir=tmp_path)
    assert result.metrics["steps"].tolist() == [4096, 8192]
    assert (result.metrics["episode_return"] < -50).all()
    epo_jax.render(epo_jax.load(tmp_path).policy, KEY, tmp_path / "film.gif", frames=3)
    assert Image.open(tmp_path / "film.gif").size == (600, 422)


@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "MinAtar" in name])
def test_pictures_that_are_stored_as_bytes_lose_nothing(name):
    env, params = gymnax.make(name)
    adapted = Config(env=name).make_env()
    shown = jax.jit(lambda: (env.reset(KEY, params)[0], adapted.reset(KEY)[1]))()
    assert shown[1].dtype == np.uint8
    np.testing.assert_array_equal(shown[0].ravel(), shown[1])


def test_evolution_strategies_run_on_gymnasium():
    config = ESConfig(
        env="gymnasium:Pendulum-v1", actor=SMALL, population=4, generations=2, test_episodes=1
    )
    assert train(config).metrics["steps"].tolist() == [1000, 2000]


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_playground_trains_and_truncates_at_its_time_limit(impl):
    config = tiny(playground.CONFIG.env, 2, env_kwargs={"episode_length": 20, "impl": impl})
    result = train(config)
    assert_finite(result.policy.params)
    assert (result.state.per_device.rollout.time == 12).all()
    assert (
        np.isnan(result.metrics["episode_return"][0])
        and 10 < result.metrics["episode_return"][1] < 20
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "LunarLander-v3"}, "start with 'gymnasium:'"),
        ({"env": "gymnasium:LunarLander"}, "Did you mean 'LunarLander-v3'"),
        ({"env": "gymnasium:CartPole-v1", "env_kwargs": {"wind": 1}}, "wind"),
        ({"env": "gymnasium:CartPole-v1", "env_params": {"gravity": 1}}, "use env_kwargs"),
        ({"env": "playground:CartPoleBalance"}, "Did you mean 'CartpoleBalance'"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        epo_jax.build(Config(**settings))
