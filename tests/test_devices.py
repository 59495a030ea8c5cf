import dataclasses
import re

import jax
import numpy as np
import pytest

from epo_jax import ESConfig, Evolution, build
from epo_jax.algorithms import EPO
from epo_jax.algorithms.epo.learning import gradients
from epo_jax.algorithms.epo.losses import scaled_advantages
from epo_jax.algorithms.trainer import DEVICE_AXIS
from epo_jax.networks import encoders
from epo_jax.ops.statistics import RunningMoments
from tests.helpers import random_batch, some_devices, tiny, train
from tests.test_pairs import COVERS, config_with

HOST_CALL = r"custom_call @\S*callback|stablehlo\.(send|recv|infeed|outfeed)"
CONFIG = tiny(generations=25, evolution=Evolution(spread=0), critic_ema=0.9)


@pytest.fixture(scope="module", params=[2, 4])
def result(request):
    return train(CONFIG, devices=request.param)


def test_replicas_stay_identical_and_environments_differ(result):
    devices = len(result.state.per_device.rollout.episode)
    assert result.metrics["evolved"].any()
    for leaf in jax.tree.leaves(result.state.replace(per_device=None)):
        first, *others = (shard.data for shard in leaf.addressable_shards)
        assert len(others) == devices - 1
        for other in others:
            np.testing.assert_array_equal(other, first)
    observations = np.asarray(result.state.per_device.rollout.observation)
    assert len(np.unique(observations[:, :, 0, 0])) == CONFIG.num_envs // CONFIG.num_genes
    assert result.policy.observation_moments.count == CONFIG.total_steps


def test_the_gradient_of_a_batch_equals_one_devices(result):
    devices, policy = len(result.state.per_device.rollout.episode), result.policy
    batch = random_batch(policy, (24, 4))

    def gradient(plan, share):
        advantages = scaled_advantages(plan, policy, share.advantage)
        return gradients(
            plan, policy, {}, share.replace(scaled_advantage=advantages), jax.random.key(0), 0
        )[0]

    whole = jax.jit(gradient)(EPO.create(CONFIG, 1, 2**32), batch)
    plan = EPO.create(CONFIG, devices, 2**32)
    shares = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch)
    pooled = jax.pmap(
        lambda share: gradient(plan, share), DEVICE_AXIS, devices=some_devices(devices)
    )(shares)
    for found, expected in zip(jax.tree.leaves(pooled), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(found[-1], expected, atol=1e-5 * np.abs(expected).max())


def test_statistics_are_pooled():
    rows = np.float32(np.random.default_rng(0).normal(size=(4, 9, 2)) * np.arange(4)[:, None, None])
    start = RunningMoments.guess(rows[0])
    pooled = jax.pmap(lambda share: start.update(share, "d"), "d", devices=some_devices(4))(rows)
    np.testing.assert_allclose(pooled.variance[0], rows.var(axis=(0, 1)), rtol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_generation_lowers_for_accelerators_without_callbacks(platform, env):
    config = dataclasses.replace(CONFIG, env=env, continuous_head="beta")
    init, step = build(config, devices=some_devices(2))
    state = jax.eval_shape(init, jax.random.key(0))
    module = jax.export.export(jax.jit(step), platforms=[platform])(state).mlir_module()
    assert "all_reduce" in module
    assert not re.search(HOST_CALL, module)


@pytest.mark.parametrize(
    "config", [config_with(COVERS[0]), ESConfig(env="Acrobot-v1", variant="nsra")]
)
def test_all_options_and_evolution_strategies_lower_for_accelerators_too(config):
    init, step = build(config, devices=some_devices(2))
    state = jax.eval_shape(init, jax.random.key(0))
    module = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(state).mlir_module()
    assert "all_reduce" in module and not re.search(HOST_CALL, module)


def test_an_accelerators_convolution_equals_a_cpus():
    rng = np.random.default_rng(0)
    pictures, kernel = (np.float32(rng.normal(size=s)) for s in [(2, 19, 22, 3), (4, 4, 3, 5)])
    found = [
        way(2, "float32", pictures, kernel) for way in (encoders._native, encoders._by_patches)
    ]
    np.testing.assert_allclose(*found, atol=1e-4)
