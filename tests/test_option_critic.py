"""Options in rollouts, in `Policy.act`, and in files."""

import dataclasses

import jax
import numpy as np
import pytest

import epo_jax
from epo_jax import ConfigError, Master, Network, Options
from epo_jax.data.rollout import collect
from tests.helpers import assert_same_bits, tiny, train

KEY, GRU = jax.random.key(0), Network(width=8, depth=1, memory="gru")
SETTINGS = {"options": Options(count=3), "master": Master(), "learning_rate": 0.03}
CONFIG = tiny("Pendulum-v1", actor=GRU, env_params={"max_steps_in_episode": 11}, **SETTINGS)


@pytest.fixture(scope="module")
def result():
    return train(CONFIG)


def test_an_option_runs_until_it_ends_or_its_episode_does(result):
    rollout = jax.tree.map(lambda x: x[0], jax.device_get(result.state.per_device.rollout))

    @jax.jit
    def play(policy):
        weights = policy.params, policy.genome
        _, steps = collect(policy.env, policy.agent, *weights, rollout, KEY, 16)
        replayed = policy.agent.unroll(*weights, rollout.memory, steps).distribution
        return steps, replayed.log_prob(steps.action)

    steps, replayed = jax.device_get(play(result.policy))
    np.testing.assert_allclose(replayed, steps.log_prob, atol=1e-4)
    (previous, before, option, drawn), first = steps.extras, steps.time == 0
    assert first.any() and drawn[first].all() and 0.05 < drawn[~first].mean() < 0.95
    np.testing.assert_array_equal(before[1:], option[:-1] * ~first[1:, ..., None])
    np.testing.assert_array_equal(option[~drawn], before[~drawn])
    np.testing.assert_array_equal(previous[..., -3:], before)
    assert option.sum(axis=(0, 1, 2)).all()


def test_act_and_export_carry_the_running_option(result, tmp_path):
    policy, observations = result.policy, np.ones((3, 3), np.float32)
    head = jax.tree.map(np.array, policy.params["actor"]["head"])
    head["bias"][3:] = [-50, -50, 50, 50, 0, 0]  # only the last option ends, and the first follows
    policy = policy.replace(
        params=policy.params | {"actor": policy.params["actor"] | {"head": head}}
    )
    _, memory = policy.act(observations)
    assert memory["option"].argmax(axis=-1).tolist() == [0, 0, 0]
    inputs = observations, memory | {"option": np.eye(3, dtype=np.float32)}, np.zeros(3, np.float32)
    actions, after = policy.act(*inputs[:2], reward=inputs[2])
    assert after["option"].argmax(axis=-1).tolist() == [0, 1, 0]
    epo_jax.export(policy, tmp_path / "policy")
    call = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes())).call
    np.testing.assert_allclose(call(*inputs)[0], actions, atol=1e-6)


def test_a_run_resumes_and_loads(result, tmp_path):
    train(dataclasses.replace(CONFIG, total_steps=256), run_dir=tmp_path)
    assert_same_bits(train(CONFIG, run_dir=tmp_path).state, result.state)
    assert_same_bits(epo_jax.load(tmp_path).policy.params, result.policy.params)
    with pytest.raises(ConfigError, match=r"options=.*count=3.* would work"):
        train(dataclasses.replace(CONFIG, options=Options(count=2)), init=result.policy)


@pytest.mark.slow
def test_feed_forward_options_need_no_reward_and_run_under_vmap_on_two_devices():
    config, devices = tiny(options=Options()), jax.devices("cpu")[:2]
    results = jax.vmap(lambda key: epo_jax.train(config, key, devices=devices))(
        jax.random.split(KEY)
    )
    policy = jax.tree.map(lambda x: x[0], results.policy)
    _, memory = policy.act(np.zeros(4))
    assert policy.act(np.zeros(4), memory)[1]["option"].sum() == 1
    assert np.isfinite(policy.value(np.zeros(4), memory))
