"""Discrete SAC, and its replay buffer."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import epo_jax
from epo_jax import ConfigError, Network, SACConfig, TimeStep, build, cli
from epo_jax.data.replay import Replay, Steps
from tests.helpers import SMALL, assert_finite, assert_same_bits, tiny, train
from tests.probes import Canvas, Probe

KEY = jax.random.key(0)


class Doors:
    """Door 0 pays 1 and ends the episode. Door 1 pays 0.6 and is cut short. Door 2 is locked."""

    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, key):
        return 0, {"x": jnp.ones(1), "action_mask": jnp.array([True, True, False])}

    def step(self, key, state, action):
        reward = jnp.array([1.0, 0.6, 100.0])[action]
        return state, TimeStep(self.reset(key)[1], reward, action == 0, action > 0)


def small(env, generations, **changes):
    sizes = {"num_envs": 4, "rollout_length": 4, "updates": 8, "batch_size": 32, "buffer_size": 80}
    settings = sizes | {"actor": SMALL, "critic": SMALL, "schedule": "constant"} | changes
    return SACConfig(env=env, total_steps=16 * generations, **settings)


DOORS = small(Doors(), 300, gamma=0.7, tau=0.1, learning_rate=0.01, alpha_learning_rate=0.05)


@pytest.fixture(scope="module")
def result():
    return train(DOORS, devices=2)


def test_values_go_on_past_a_truncation_and_entropy_meets_its_target(result):
    policy, metrics = result.policy, result.metrics
    observation = Doors().reset(KEY)[1]
    entropy, alpha = metrics["entropy"][-50:].mean(), metrics["alpha"][-50:].mean()
    assert entropy == pytest.approx(0.6 * np.log(2), abs=0.02)
    # The soft value V solves V = α·ln(exp(1 / α) + exp((0.6 + 0.7·V) / α)).
    value = 0.0
    for _ in range(100):
        value = alpha * np.logaddexp(1 / alpha, (0.6 + 0.7 * value) / alpha)
    assert policy.value(observation) + alpha * entropy == pytest.approx(value, rel=0.05)
    assert policy.act(observation)[0] == 1
    assert metrics["episode_return"].max() <= 1


def test_a_run_resumes_with_its_buffer_and_loads(result, tmp_path):
    train(dataclasses.replace(DOORS, total_steps=16 * 7), devices=2, run_dir=tmp_path)
    assert_same_bits(train(DOORS, devices=2, run_dir=tmp_path).state, result.state)
    assert_same_bits(epo_jax.load(tmp_path, DOORS.env).state.per_device, result.state.per_device)
    actions = result.state.per_device.replay.steps.action
    assert actions.shape == (2, 2, 20) and np.any(actions[0] != actions[1])


def test_the_buffer_draws_evenly_from_the_latest_steps():
    replay, zeros = Replay.empty(jnp.zeros((2, 1)), slots=4), jnp.zeros((2, 2))
    for start, held in ((1, range(1, 5)), (5, range(1, 9)), (9, range(5, 13))):
        rewards = start + jnp.arange(4.0).reshape(2, 2)
        replay = replay.add(Steps(zeros[..., None], zeros, rewards, zeros[..., None], zeros, zeros))
        drawn, counts = np.unique(replay.take(replay.draw(KEY, 2, 2000)).reward, return_counts=True)
        assert drawn.tolist() == list(held) and counts.min() > 0.85 * counts.mean()


def test_pictures_stay_bytes_in_the_buffer():
    class Colours(Canvas):
        action_space = Probe.action_space

        def step_env(self, key, state, action, params):
            return super().step_env(key, state, (action, action), params)

    state = jax.eval_shape(build(small(Colours(), 1, decoder="variational")).init, KEY)
    steps = state.per_device.replay.steps
    assert steps.observation.dtype == steps.next_observation.dtype == np.uint8
    assert state.policy.params.keys() == {"actor", "critic", "encoder", "decoder"}


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("Pendulum-v1", {}, "one discrete choice.*1 continuous"),
        ("CartPole-v1", {"decoder": "deterministic"}, "with a picture"),
        ("Breakout-MinAtar", {"buffer_size": 2e9}, "buffer_size needs about"),
        ("CartPole-v1", {"actor": Network(memory="gru")}, "FrameStack"),
    ],
)
def test_what_cannot_work_is_refused(env, changes, message):
    with pytest.raises(ConfigError, match=message):
        build(SACConfig(env=env, **changes))


@pytest.mark.slow
def test_a_host_environment_resumes_with_its_buffer(tmp_path):
    first = train(small("gymnasium:CartPole-v1", 2), run_dir=tmp_path).state.per_device.replay
    second = train(small("gymnasium:CartPole-v1", 3), run_dir=tmp_path).state.per_device.replay
    assert_same_bits(second.steps.observation[:, :, :8], first.steps.observation[:, :, :8])
    assert (second.filled == 12).all()


@pytest.mark.slow
def test_seeds_run_under_vmap_and_ppo_can_take_the_actor_over():
    config, devices = small("CartPole-v1", 3), jax.devices()[:1]
    both = jax.vmap(lambda key: epo_jax.train(config, key, devices=devices))(jax.random.split(KEY))
    assert_finite(both.policy.params)
    policy = jax.tree.map(lambda x: x[1], both.policy)
    taken = train(tiny(num_genes=1, learning_rate=0), init=policy).policy
    assert_same_bits(taken.params["actor"], policy.params["actor"])


@pytest.mark.slow
def test_the_commands_work_on_sac_ae(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--algorithm", "sac", "--decoder", "variational", "--updates", "2", "--run-dir", "run"]
    cli.main(["train", "Catch-bsuite", "--total-steps", "512", *flags])
    cli.main(["train", "--config", "run/config.json", "--total-steps", "768", "--run-dir", "run"])
    for command in ("evaluate", "plot", "export"):
        cli.main([command, "run"])
    result = epo_jax.load("run")
    assert result.metrics["steps"].tolist() == [256, 512, 768]
    assert len(epo_jax.plot_reconstructions(result.policy, KEY, frames=3).axes) == 6
