import dataclasses

import jax
import numpy as np

import epo_jax
from epo_jax import Config, Network

SMALL = Network(width=16, depth=1)


def tiny(env="CartPole-v1", generations=3, **changes):
    """A config that compiles and runs quickly. Tests that use it unchanged share one program."""
    config = Config(
        env=env, actor=SMALL, critic=SMALL, num_genes=4, gene_size=4, num_envs=16,
        rollout_length=16, epochs=2, minibatches=2, value_bins=32,
    )  # fmt: skip
    config = dataclasses.replace(config, **changes)
    steps = generations * config.num_envs * config.rollout_length
    return dataclasses.replace(config, total_steps=steps)


def train(config, seed=0, devices=1, **options):
    options = {"progress": False, "devices": jax.devices()[:devices]} | options
    return epo_jax.train(config, jax.random.key(seed), **options)


def assert_same_bits(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_finite(tree):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
