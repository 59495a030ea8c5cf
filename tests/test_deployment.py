"""Saved policies and ONNX files, for every head, encoder and memory."""

import json
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import epo_jax
from epo_jax import Config, ConfigError, Network, Options, PretrainConfig, SACConfig, TimeStep
from epo_jax.algorithms import TRAINERS
from tests.helpers import assert_same_bits, tiny, train

KEY, STORED = jax.random.key(0), Path(__file__).parent / "stored" / "policy-format-1"


class Shows:
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, key):
        return 0, jax.tree.map(jnp.zeros_like, self.observation_space.sample())

    def step(self, key, state, action):
        return state, TimeStep(self.reset(key)[1], 0.0, False)


class Stock(nn.Module):
    @nn.compact
    def __call__(self, observation):
        maps = nn.gelu(
            nn.Conv(4, (3, 3), strides=2)(observation["picture"] / 255), approximate=False
        )
        maps = nn.max_pool(maps, (2, 2)) + nn.avg_pool(nn.GroupNorm(2)(maps), (2, 2))
        tokens = nn.MultiHeadAttention(2)(maps.reshape(len(maps), -1, 4)).mean(axis=1)
        return nn.LayerNorm()(tokens + nn.Embed(5, 4)(observation["word"]))


def picture(side):
    return Box(0, 255, (side, side, 3), np.uint8)


VECTOR, BOUNDED = Box(-9, 9, (3,)), Box(np.float32([4, -1]), np.float32([14, 1]))
WORDS = Dict(picture=picture(9), word=Discrete(5))
MASKED = Dict(x=VECTOR, action_mask=gymnasium.spaces.MultiBinary(5), privileged_state=VECTOR)
MIXED = Dict(choice=Discrete(2, start=3), how=Tuple([BOUNDED, Discrete(3)]))
# The first three stand for the rest in the quick tests.
CASES = {
    "mixed actions, masks, LSTM, options": (
        MASKED,
        MIXED,
        {"memory": "lstm"},
        {"options": Options()},
    ),
    "Beta, convolutions, GRU, LIMe": (
        picture(16),
        BOUNDED,
        {"encoder": "conv", "memory": "gru", "torso": "lime"},
        {"continuous_head": "beta"},
    ),
    "stock flax layers": (WORDS, BOUNDED, {"encoder": Stock(), "torso": nn.Dense(8)}, {}),
    "Gaussian, GELU": (VECTOR, BOUNDED, {"activation": "gelu"}, {"num_genes": 1}),
    "masked choices": (MASKED, MultiDiscrete([2, 3]), {"activation": "elu"}, {}),
    "masked combinations": (
        Dict(x=VECTOR, action_mask=gymnasium.spaces.MultiBinary((2, 3))),
        MultiDiscrete([2, 3]),
        {},
        {},
    ),
    "mixed with a Beta": (VECTOR, MIXED, {"conditioning": "film"}, {"continuous_head": "beta"}),
    "one-hot": (
        Tuple([Discrete(4), MultiDiscrete([2, 3])]),
        Discrete(3),
        {},
        {"sampled_latents": True},
    ),
    "large pictures": (picture(40), BOUNDED, {"encoder": "conv", "latents": 5}, {}),
    "bfloat16": (VECTOR, BOUNDED, {"dtype": "bfloat16", "width": 8}, {}),
    "SAC-AE": (picture(8), Discrete(3), {}, {"kind": SACConfig, "decoder": "variational"}),
    "strategies": (VECTOR, Box(-np.inf, np.inf, (2, 2)), {}, {"kind": epo_jax.ESConfig}),
    "an encoder": (picture(8), Discrete(3), {}, {"kind": PretrainConfig, "method": "inverse"}),
}


def made_up(name):
    """A policy with random numbers in it, its networks' shape, and a batch of observations."""
    observations, actions, shape, settings = CASES[name]
    settings, network, rng = dict(settings), Network(**shape), np.random.default_rng(0)
    config = settings.pop("kind", Config)(
        env=Shows(observations, actions), actor=network, **settings
    )
    trainer = TRAINERS[type(config)].create(config, 1, 2**34)
    like = jax.eval_shape(trainer.init, np.zeros(2, np.uint32)).policy
    policy = jax.tree.map(lambda x: rng.uniform(0.5, 2, x.shape).astype(x.dtype), like)
    policy = policy.replace(
        genome=jax.tree.map(lambda x: x / 9, policy.genome), fittest=np.int32(0)
    )
    params = jax.tree.map(
        lambda x: np.float32(rng.normal(size=x.shape) / max(x.size / x.shape[-1], 9) ** 0.5),
        like.params,
    )
    observations.seed(0)
    batch = jax.tree.map(lambda *x: np.stack(x), *(observations.sample() for _ in range(9)))
    batch = jax.tree.map(
        lambda x: x.astype({"int8": bool, "int64": np.int32}.get(x.dtype.name, x.dtype)), batch
    )
    return policy.replace(params=params, env=trainer.env), network, batch


def outputs_of(policy, batch):
    """The inputs of a second step, and its outputs, as an exported file has them."""
    if "actor" not in policy.params:
        return {"observation": batch}, {"features": policy.encode(batch)}
    actions, memory = policy.act(batch)
    if memory is None:
        return {"observation": batch}, {"action": actions}
    rewards = np.linspace(-3, 3, 9, dtype=np.float32)
    actions, after = policy.act(batch, memory, reward=rewards)
    inputs = {"observation": batch, "memory": memory, "reward": rewards}
    return inputs, {"action": actions, "next_memory": after}


def by_name(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(x) for path, x in leaves
    }


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (i > 2)) for i, x in enumerate(CASES)]
)
def test_a_saved_policy_and_its_onnx_file_act_as_the_policy_does(name, tmp_path):
    policy, network, batch = made_up(name)
    inputs, expected = map(by_name, outputs_of(policy, batch))
    assert any(len(np.unique(x, axis=0)) > 1 for x in expected.values())
    epo_jax.save(policy, tmp_path / "policy")
    loaded = epo_jax.load_policy(tmp_path / "policy", actor=network)
    assert_same_bits(loaded.params, {group: policy.params[group] for group in loaded.params})

    epo_jax.export(loaded, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [x.name for x in session.get_outputs()] == list(expected)
    for rows in (slice(None), slice(1)):
        found = session.run(None, {x.name: inputs[x.name][rows] for x in session.get_inputs()})
        for array, reference in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(array, reference[rows], 1e-5, 1e-5, strict=True)


def test_what_onnx_cannot_hold_is_refused_by_name(tmp_path):
    policy, network, _ = made_up("stock flax layers")
    actor = policy.agent.actor.clone(
        network=Network(encoder=Stock(), torso=nn.Sequential([jnp.sort]))
    )
    head = {"kernel": np.ones((8, 2), np.float32), "bias": np.ones(2, np.float32)}
    policy = policy.replace(
        agent=policy.agent.replace(actor=actor),
        params=policy.params
        | {"actor": {"head": head, "log_deviation": np.zeros((8, 2), np.float32)}},
    )
    with pytest.raises(ValueError, match=r"JAX's sort.*jaxexport would work"):
        epo_jax.export(policy, tmp_path / "policy.onnx")
    epo_jax.save(policy, tmp_path / "policy")
    with pytest.raises(ConfigError, match="Pass the policy's Network as actor"):
        epo_jax.load_policy(tmp_path / "policy")
    with pytest.raises(ConfigError, match="actor does not fit"):
        epo_jax.load_policy(tmp_path / "policy", actor=network)
    assert [path.name for path in tmp_path.iterdir()] == ["policy"]


def test_a_trained_policy_is_small_and_plays_again_in_its_environment(tmp_path):
    policy, path = train(tiny()).policy, tmp_path / "policy.npz"
    epo_jax.save(jax.tree.map(lambda x: np.stack([x, x]), policy), path)
    both = epo_jax.load_policy(path, "CartPole-v1")
    second = jax.tree.map(lambda x: x[1], both)
    assert_same_bits(epo_jax.evaluate(second, KEY), epo_jax.evaluate(policy, KEY))
    assert path.stat().st_size < 20_000

    epo_jax.save(policy, path)
    with pytest.raises(ConfigError, match=r"load_policy\(path, env="):
        epo_jax.evaluate(epo_jax.load_policy(path), KEY)
    with pytest.raises(ConfigError, match="was trained on"):
        epo_jax.load_policy(path, "Acrobot-v1")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match="is damaged"):
        epo_jax.load_policy(path)


def test_a_policy_in_format_1_still_acts_the_same_and_its_onnx_file_needs_no_jax(tmp_path):
    policy = epo_jax.load_policy(STORED.with_suffix(".npz"))
    pinned = json.loads(STORED.with_suffix(".json").read_text())
    batch = {
        name: np.array(x, bool if "mask" in name else np.float32)
        for name, x in pinned["inputs"].items()
    }
    inputs, outputs = outputs_of(policy, batch)
    for name, found in by_name(outputs | {"value": policy.value(batch)}).items():
        np.testing.assert_allclose(found, pinned["outputs"][name], 1e-4, 1e-5)

    epo_jax.export(policy, tmp_path / "policy.onnx")
    np.savez(tmp_path / "inputs.npz", **by_name(inputs))
    script = """
import sys, numpy, onnxruntime
session, inputs = onnxruntime.InferenceSession("policy.onnx"), numpy.load("inputs.npz")
inputs = {x.name: inputs[x.name] for x in session.get_inputs()}
print(session.run(["action/how/0"], inputs)[0].tolist())
assert "jax" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(printed), outputs["action"]["how"][0], 1e-5)
