"""Encoders that learn without reward."""

import dataclasses

import jax
import numpy as np
import pytest

import epo_jax
from epo_jax import (
    VAE,
    Augment,
    ConfigError,
    Curiosity,
    Master,
    Network,
    PretrainConfig,
    build,
    cli,
)
from epo_jax.algorithms.starting import infer_from_policy
from tests.helpers import assert_finite, assert_same_bits, tiny, train

KEY, CATCH = jax.random.key(0), "Catch-bsuite"
SIZES = {"num_envs": 8, "rollout_length": 8, "minibatches": 2}
ENCODER = Network(encoder="conv", latents=8)
CONFIG = PretrainConfig(
    env=CATCH, actor=ENCODER, total_steps=64 * 150, learning_rate=0.005, **SIZES
)


@pytest.fixture(scope="module")
def result():
    return train(CONFIG, devices=2)


def test_a_vae_redraws_frames(result):
    frames, redrawn = np.reshape(epo_jax.plot_reconstructions(result.policy, KEY).axes, (2, 8))
    frames, redrawn = (
        np.array([x.images[0].get_array() for x in row]) for row in (frames, redrawn)
    )
    assert frames.shape == (8, 10, 5, 3) and len(np.unique(frames, axis=0)) > 4
    assert np.square(frames - redrawn).sum() < 0.3 * np.square(frames - frames.mean(axis=0)).sum()


def test_a_run_resumes_and_its_encoder_exports_but_does_not_act(result, tmp_path):
    train(dataclasses.replace(CONFIG, total_steps=64), devices=2, run_dir=tmp_path)
    assert_same_bits(train(CONFIG, devices=2, run_dir=tmp_path).state, result.state)
    policy, frames = epo_jax.load(tmp_path).policy, np.float32(np.eye(50)[:3].reshape(3, 10, 5))
    epo_jax.export(policy, tmp_path / "encoder")
    call = jax.export.deserialize(bytearray((tmp_path / "encoder").read_bytes())).call
    np.testing.assert_allclose(call(frames), result.policy.encode(frames), atol=1e-5)
    with pytest.raises(ValueError, match="an encoder alone"):
        policy.act(frames)


def test_a_later_run_takes_the_encoders_shape(result):
    config = infer_from_policy(epo_jax.SACConfig(env=CATCH), result.policy)
    assert config.actor == config.critic == ENCODER


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "with a picture"),
        ({"env": CATCH, "method": "inverse", "gap": 0}, "no action to tell"),
        ({"env": CATCH, "gap": 33}, "must fit into rollout_length"),
        ({"env": CATCH, "player": "runs/catch"}, "must be a policy"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        build(PretrainConfig(**settings))


@pytest.mark.slow
def test_a_frozen_encoder_serves_ppo_whose_policy_can_play_for_the_next(result, tmp_path):
    config = tiny(CATCH, 150, freeze_encoder=True, learning_rate=0.01)
    player = train(config, init=result.policy).policy
    assert_same_bits(player.params["encoder"], result.policy.params["encoder"])
    config = dataclasses.replace(CONFIG, method="inverse", player=player)
    metrics = train(config, run_dir=tmp_path).metrics
    assert (
        metrics["episode_return"][-50:].mean()
        > 0.5
        > -0.3
        > result.metrics["episode_return"][-50:].mean()
    )
    assert metrics["inverse_loss"][-10:].mean() < 0.7 * metrics["inverse_loss"][0]
    assert epo_jax.load(tmp_path).policy.params.keys() == {"encoder", "inverse"}
    with pytest.raises(ConfigError, match="player"):
        train(dataclasses.replace(config, player=None), run_dir=tmp_path)


@pytest.mark.slow
def test_seeds_run_under_vmap_and_from_the_command_line(tmp_path):
    config, devices = dataclasses.replace(CONFIG, total_steps=128, gap=2), jax.devices()[:1]
    both = jax.vmap(lambda key: epo_jax.train(config, key, devices=devices))(jax.random.split(KEY))
    assert_finite(both.policy.params)
    flags = ["--algorithm", "pretrain", "--method", "inverse", "--total-steps", "1"]
    cli.main(["train", CATCH, *flags, "--run-dir", str(tmp_path)])
    cli.main(["plot", str(tmp_path)])


@pytest.mark.slow
def test_a_vae_and_ndigo_work_with_the_master_on_two_devices_and_resume(tmp_path):
    curiosity = Curiosity(method="ndigo", width=4, belief_size=4, horizon=3)
    addons = {"vae": VAE(), "augment": Augment(), "curiosity": curiosity, "master": Master()}
    train(tiny(CATCH, 2, **addons), devices=2, run_dir=tmp_path)
    resumed = train(tiny(CATCH, 20, **addons), devices=2, run_dir=tmp_path)
    assert_same_bits(resumed.state, train(tiny(CATCH, 20, **addons), devices=2).state)
    assert resumed.metrics["vae_loss"][-1] < resumed.metrics["vae_loss"][0]
    assert epo_jax.load(tmp_path).policy.encode(np.zeros((10, 5))).shape == (128,)
