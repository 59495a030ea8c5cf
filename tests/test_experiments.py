"""Metrics, evaluation during training, sweeps, and what a notebook shows."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import epo_jax
from epo_jax import Config, ConfigError, Network, cli
from epo_jax.run import loop
from tests.helpers import assert_same_bits, some_devices, tiny, train
from tests.probes import Probe
from tests.test_sac import small

KEY, change = jax.random.key(0), dataclasses.replace
OPTIONS = {"devices": some_devices(1), "progress": False, "checkpoint_seconds": 0}
EVALUATED = tiny(generations=12, evaluate_every=700, evaluate_episodes=16, learning_rate=0.02)


@pytest.fixture(scope="module")
def evaluated():
    policies = []
    return train(EVALUATED, callback=lambda row, policy: policies.append(policy)), policies


def test_evaluation_changes_no_bit_of_training(evaluated):
    (result, _), plain = evaluated, train(tiny(generations=12, learning_rate=0.02))
    assert_same_bits(*((x.policy.params, x.state.per_device) for x in (result, plain)))
    assert_same_bits({name: result.metrics[name] for name in plain.metrics}, plain.metrics)
    assert np.isfinite(result.metrics["eval_return"]).tolist() == [False, False, True] * 4


def test_the_record_and_the_callback_get_the_policy_that_was_evaluated(evaluated):
    result, policies = evaluated
    (best,) = np.flatnonzero(result.metrics["eval_return"] == result.state.best_return)
    assert_same_bits(result.state.record.policy.params, policies[best].params)
    greedy = epo_jax.evaluate(policies[best], KEY)
    assert abs(greedy.mean() - result.state.best_return) < greedy.std()


@pytest.mark.slow
def test_sac_is_evaluated_on_two_devices_and_on_the_host():
    config = small("gymnasium:CartPole-v1", 4, evaluate_every=32, evaluate_episodes=3)
    result, plain = train(config, devices=2), train(change(config, evaluate_every=None), devices=2)
    assert (result.metrics["eval_return"] > 7).tolist() == [False, True] * 2
    assert_same_bits(result.policy.params, plain.policy.params)


@pytest.mark.slow
def test_a_film_shows_a_robot_under_a_caption_that_counts(tmp_path):
    policy = train(tiny("playground:CartpoleBalance", 1)).policy
    epo_jax.render(policy, KEY, tmp_path / "film.gif", frames=9)
    frames = [
        np.array(x.convert("RGB"), int)
        for x in ImageSequence.all_frames(Image.open(tmp_path / "film.gif"))
    ]
    assert len(np.unique([frame[:22] for frame in frames], axis=0)) == 9
    brown = (
        np.abs(frames[0] - [178, 127, 76]).max(axis=-1) < 9
    )  # the cart's and the pole's material
    assert 0.01 < brown.mean() < 0.2


def test_the_learners_metrics(evaluated):
    metrics = evaluated[0].metrics
    np.testing.assert_allclose(metrics["episode_length"], metrics["episode_return"], 1e-6)
    assert 0 < metrics["clip_fraction"].max() < 1 and metrics["gradient_norm/critic"].all()
    assert not train(change(EVALUATED, learning_rate=0)).metrics["clip_fraction"].any()


@pytest.mark.slow
def test_a_critic_that_knows_the_values_explains_their_variance():
    params = {"first_reward": 5, "terminate_at": 2}
    metrics = train(tiny(Probe(), 60, env_params=params, learning_rate=0.01)).metrics
    assert metrics["explained_variance"][0] < 0.1 and metrics["explained_variance"][-1] > 0.99
    assert set(metrics["episodes"]) == {128} and set(metrics["episode_length"]) == {2}


@pytest.mark.parametrize("together", [False, True])
def test_a_sweep_survives_a_diverging_run_and_resumes_to_the_same_bits(
    together, tmp_path, monkeypatch
):
    def sweep(folder):
        over, options = {"learning_rate": [1e-3, 1e38]}, OPTIONS | {"together": together}
        with pytest.warns(UserWarning, match=r"learning_rate=1e\+38, seed \d has diverged. Gen"):
            return epo_jax.sweep(tiny(generations=5), over, seeds=2, run_dir=folder, **options)

    def kill(run, **options):
        save(run, **options)
        if run.done == 2:  # with the disk as a kill would leave it: other runs are behind
            shutil.copytree(tmp_path / "first", tmp_path / "killed")
            raise InterruptedError

    whole, save = sweep(tmp_path / "whole"), loop.Loop.save
    with monkeypatch.context() as patch, pytest.raises((InterruptedError, FileExistsError)):
        patch.setattr(loop.Loop, "save", kill)
        patch.setattr(loop, "_CHUNK_SECONDS", 0)
        patch.setattr("epo_jax.run.lockstep._CHUNK_SECONDS", 0)
        epo_jax.sweep(
            tiny(generations=5), {"learning_rate": [1e-3, 1e38]}, seeds=2,
            run_dir=tmp_path / "first", together=together, **OPTIONS,
        )  # fmt: skip
    label = "learning_rate=0.001"
    assert_same_bits(sweep(tmp_path / "killed")[label], whole[label])

    alone = train(tiny(generations=5, learning_rate=1e-3), seed=1)
    for run in (whole[label][1], epo_jax.load(tmp_path / "whole" / label / "seed-1")):
        np.testing.assert_allclose(run.metrics["value_loss"], alone.metrics["value_loss"], 1e-4)
    for runs in (whole, tmp_path / "whole"):
        entries = epo_jax.compare(runs, KEY).entries
        assert [entry.diverged for entry in entries.values()] == [0, 2]


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        ({"learning_rate": [1e-3, -1]}, {}, "learning_rate=-1 must"),
        ({"actor.widht": [8]}, {}, "Did you mean 'width'"),
        ({"num_envs": [16, 17]}, {}, "num_envs=17"),
        ({"gamma": 0.9}, {}, "A list of values"),
        ({"gamma": [0.9, 0.9]}, {}, "read alike"),
        ({}, {"seeds": 0}, "seeds=0"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run_starts(over, options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        epo_jax.sweep(tiny(), over, run_dir=tmp_path, **OPTIONS | options)
    assert not any(tmp_path.iterdir())


def test_reprs_are_short(evaluated):
    config = Config(env="CartPole-v1", gamma=0.9, actor=Network(width=8))
    assert repr(config) == "Config(env='CartPole-v1', actor=Network(width=8), gamma=0.9)"
    result = evaluated[0]
    assert repr(result).startswith("Result(generations=12, steps=3072, episode_return=")
    assert repr(result.policy) == "Policy(features=4, actions=2, weights=866, genes=4)"
    assert len(repr(result.state)) < 100 and repr(jax.eval_shape(lambda: result)) == "Result(...)"


@pytest.mark.slow
def test_init_starts_from_a_folder_or_a_file_and_the_refusal_names_it(tmp_path, monkeypatch):
    def command(*words):
        cli.commands._parse(list(words))()

    monkeypatch.chdir(tmp_path)
    first = train(tiny(), run_dir="first").policy
    with pytest.raises(ConfigError, match="--init"):
        command("train", "--config", "first/config.json", "--gamma", ".5", "--run-dir", "first")
    command("save", "first")
    for name, source in (("second", "first"), ("third", "first/policy.npz")):
        flags = "--learning-rate", "0", "--total-steps", "1", "--run-dir", name
        command("train", "CartPole-v1", "--init", source, *flags)
        assert_same_bits(epo_jax.load(name).policy.params, first.params)
