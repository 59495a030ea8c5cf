"""Memory, pictures, augmentation and curiosity."""

import dataclasses

import jax
import numpy as np
import pytest

import epo_jax
from epo_jax import Augment, Config, ConfigError, Curiosity, Master, Network, build
from epo_jax.algorithms import EPO
from epo_jax.algorithms.epo.targets import estimate
from epo_jax.data.batch import Batch
from epo_jax.data.rollout import collect
from epo_jax.ops import images
from tests.helpers import assert_same_bits, context_of, random_batch, tiny, train
from tests.probes import Canvas, Probe

KEY, CANVAS = jax.random.key(0), Canvas()
CONV = Network(width=16, depth=1, encoder="conv")


@pytest.fixture(scope="module")
def recurrent():
    actor, critic = (Network(width=8, depth=1, memory=kind) for kind in ("lstm", "gru"))
    limit = {"max_steps_in_episode": 11}
    config = tiny(actor=actor, critic=critic, env_params=limit, learning_rate=0.03, gae_lambda=0)
    return config, train(config)


def test_replay_and_act_agree_with_the_rollout_across_episode_ends(recurrent):
    config, result = recurrent
    plan, policy = EPO.create(config, 1, 2**32), result.policy
    rollout = jax.tree.map(lambda x: x[0], jax.device_get(result.state.per_device.rollout))

    @jax.jit
    def play(policy, rollout):
        agent, weights = policy.agent, (policy.params, policy.genome)
        _, steps = collect(policy.env, agent, *weights, rollout, KEY, 16)
        actor = agent.unroll(*weights, rollout.memory, steps).distribution
        batch = Batch.of(steps, rollout.memory)
        return estimate(plan, policy, batch)[0], actor.log_prob(steps.action)

    batch, replayed = jax.device_get(play(policy, rollout))
    steps = batch.trajectory
    assert steps.terminated.any() and steps.truncated.any() and rollout.memory["actor"].any()
    np.testing.assert_allclose(replayed, steps.log_prob, atol=1e-5)

    # One step at a time through the public interface, from the middle of episodes.
    memory = {name: rollout.memory[name] for name in ("actor", "critic", "action")}
    reward, genes = np.float32(rollout.time > 0), np.arange(4)
    for t in range(16):
        going = (steps.time[t] > 0)[..., None]
        memory, reward = (
            jax.tree.map(lambda x, going=going: x * going, memory),
            reward * going[..., 0],
        )
        value = policy.value(steps.observation[t], memory, genes, reward)
        _, memory = policy.act(steps.observation[t], memory, gene=genes, reward=reward)
        memory["action"], reward = np.eye(2, dtype=np.float32)[steps.action[t]], steps.reward[t]
        following = policy.value(steps.next_observation[t], memory, genes, reward)
        np.testing.assert_allclose(value, batch.value[t], rtol=1e-4)
        np.testing.assert_allclose(
            reward + 0.99 * following * ~steps.terminated[t], batch.target[t], rtol=1e-4
        )


def test_with_nothing_learnt_sequences_replay_at_a_ratio_of_one(recurrent):
    frozen = dataclasses.replace(recurrent[0], learning_rate=0)
    np.testing.assert_allclose(train(frozen).metrics["kl"], 0, atol=1e-8)


def test_a_recurrent_policy_exports_with_its_memory(recurrent, tmp_path):
    policy = recurrent[1].policy
    epo_jax.export(policy, tmp_path / "policy")
    call = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes())).call
    observations, rewards = (
        np.float32(np.random.default_rng(0).normal(size=(5, 4))),
        np.ones(5, np.float32),
    )
    _, memory = policy.act(observations)
    expected = policy.act(observations, memory, reward=rewards)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        call(observations, memory, rewards),
        expected,
    )


@pytest.mark.slow
def test_memory_solves_a_chain_that_needs_it():
    network = Network(width=16, depth=1, memory="gru")
    config = tiny(
        "MemoryChain-bsuite",
        150,
        actor=network,
        critic=network,
        learning_rate=0.01,
        master=Master(),
    )
    assert epo_jax.evaluate(train(config).policy, KEY).mean() == 1


def test_pictures_stay_bytes_and_an_encoder_can_be_reused_and_frozen():
    config = tiny(CANVAS, 40, actor=CONV, critic=CONV, learning_rate=0.003)
    first = train(config)
    assert first.state.per_device.rollout.observation.dtype == np.uint8
    assert first.policy.params.keys() == {"actor", "critic", "encoder"}
    assert epo_jax.evaluate(first.policy, KEY).mean() == 1
    colour, upright = first.policy.act(np.zeros((7, 12, 12, 3), np.uint8))[0]
    assert colour.shape == upright.shape == (7,)

    encoder = first.policy.encoder_only()
    second = train(
        dataclasses.replace(config, freeze_encoder=True, share_encoder=False), 1, init=encoder
    )
    for name in ("encoder", "critic_encoder"):
        assert_same_bits(second.policy.params[name], first.policy.params["encoder"])
    assert second.policy.params.keys() == {"actor", "critic", "encoder", "critic_encoder"}
    assert second.metrics["episode_return"][0] < 0.3 < 0.9 < second.metrics["episode_return"][-1]
    with pytest.raises(ConfigError, match="do not fit"):
        train(tiny("Catch-bsuite"), init=encoder)


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("CartPole-v1", {"actor": CONV}, r"needs a picture.*\(4,\)"),
        ("CartPole-v1", {"augment": Augment()}, "with a picture"),
        ("Breakout-MinAtar", {"augment": Augment(kinds=("grayscale",))}, "RGB frames"),
        ("Catch-bsuite", {"augment": Augment(kinds=("rotate",))}, "a square"),
        ("CartPole-v1", {"actor": Network(memory="gru"), "minibatches": 16}, "sequences"),
    ],
)
def test_what_does_not_fit_is_refused(env, changes, message):
    with pytest.raises(ConfigError, match=message):
        build(Config(env=env, **changes))


def test_each_augmentation_does_what_it_says():
    image = np.float32(np.random.default_rng(0).uniform(0.2, 0.6, (8, 8, 6)))
    frames = image.reshape(8, 8, 2, 3)

    def after(name, *draws, **options):
        return np.asarray(
            jax.jit(getattr(images, name), static_argnames=list(options))(
                image, np.float32(draws), **options
            )
        )

    np.testing.assert_array_equal(after("crop", 0.99, 0, reach=2)[:-2, 2:], image[2:, :-2])
    np.testing.assert_array_equal(after("horizontal_crop", 0.99, reach=1)[:, :-1], image[:, 1:])
    np.testing.assert_array_equal([after("flip", 0), after("flip", 0.9)], [image[:, ::-1], image])
    np.testing.assert_array_equal(after("rotate", 0.8), np.rot90(image, 3))
    boxed = image.copy()
    boxed[:3, 7:] = 0
    np.testing.assert_array_equal(after("cutout", 0.99, 0, 0, 0.99), boxed)
    boxed[:3, 7:] = [0.1, 0.2, 0.3] * 2
    np.testing.assert_array_equal(after("color_cutout", 0.99, 0, 0, 0.99, 0.1, 0.2, 0.3), boxed)
    luma = frames @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(after("grayscale", 0), luma.repeat(3, axis=-1), atol=1e-6)
    np.testing.assert_allclose(
        after("color_jitter", 0.99999, 0.5, 0.5, 0.5), 1.4 * image, atol=1e-4
    )
    turned = after("color_jitter", 0.5, 0.5, 0.5, 0.6).reshape(frames.shape)
    np.testing.assert_allclose(turned @ [0.299, 0.587, 0.114], luma, atol=1e-5)
    assert np.abs(turned - frames).max() > 0.05
    draws = np.full((3, 3, 3, 3), 0.5)
    draws[1, 2, 0, 1] = 0.8413447  # one deviation, from red on the right to green
    mixed = after("random_convolution", *draws.ravel()).reshape(frames.shape)
    np.testing.assert_allclose(mixed[:, :-1, :, 1], frames[:, 1:, :, 0] / 27**0.5, atol=1e-5)


def test_the_networks_learn_from_augmented_pictures():
    config = tiny(CANVAS, 1, learning_rate=0, augment=Augment(reach=3))
    policy = build(config, devices=jax.devices()[:1]).init(KEY).policy
    policy.params["actor"]["head"]["kernel"] *= 200
    # With nothing learnt, only a change in the pictures can move a ratio from 1.
    assert train(config, init=policy).metrics["kl"][0] > 0.01


def test_a_sequence_is_augmented_alike_and_others_differently():
    policy = jax.eval_shape(build(tiny(CANVAS)).init, KEY).policy
    pictures = np.broadcast_to(np.arange(432) % 251, (2, 5, 4, 432)).astype(np.uint8)
    batch = random_batch(policy, (2, 5, 4))
    batch = batch.replace(trajectory=batch.trajectory.replace(observation=pictures))
    transform = Augment(kinds=tuple(images.DRAWS)).transform
    changed = jax.jit(lambda: transform(batch, KEY, context_of(policy)))().trajectory.observation
    np.testing.assert_allclose(changed[0], changed[1], atol=1e-3)
    assert len(np.unique(changed[0].reshape(20, -1), axis=0)) == 20


@pytest.mark.parametrize("method", ["rnd", "disagreement"])
def test_curiosity_is_rewarded_but_stays_out_of_fitness_and_returns(method):
    curiosity = Curiosity(method=method, width=4, models=2, weight=50, learning_rate=0.01)
    result = train(tiny(Probe(), 30, curiosity=curiosity, gamma=0))
    np.testing.assert_allclose(
        np.c_[result.metrics["episode_return"], result.metrics["fitness"]], 3, 1e-6
    )
    assert result.policy.value_range.high > 2
    assert result.metrics["curiosity_loss"][-1] < result.metrics["curiosity_loss"][0]
