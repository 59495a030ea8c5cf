import dataclasses
import inspect
import re

import gymnax
import jax
import numpy as np
import pytest

import epo_jax
from epo_jax import Config, ConfigError, Evolution, Network
from epo_jax.algorithms.epo.plan import make_plan
from epo_jax.settings import Settings
from tests.probes import Aim


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "Cartpole-v0"}, "Did you mean 'CartPole-v1'"),
        ({"env": gymnax.make("CartPole-v1")}, "must be a gymnax id or an instance"),
        ({"env_kwargs": {"gravity": 3}}, "go in env_params"),
        ({"env_params": {"gravty": 3}}, "Did you mean 'gravity'"),
        ({"env_params": {"gravity": "3"}}, "is text"),
        ({"env_params": gymnax.make("Pendulum-v1")[1]}, "cartpole.EnvParams"),
        ({"env": Aim((np.inf, 1)), "continuous_head": "beta"}, "'gaussian' would work"),
        ({"num_envs": 100}, "multiple of 32.*num_envs=128 would work"),
        ({"minibatches": 7}, "minibatches=4 would work"),
        ({"learning_rate": -1}, "learning_rate=-1 must be .* such as 0.0008"),
        ({"learning_rate": float("nan")}, "learning_rate=nan"),
        ({"learning_rate": "3e-4"}, "learning_rate='3e-4'"),
        ({"learning_rate": np.array([0.1, 0.2])}, "under jax.vmap"),
        ({"gamma": 1.5}, "from 0 to 1"),
        ({"gamma": None}, "gamma=None"),
        ({"epochs": 0}, "at least 1"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"total_steps": 10**30}, "total_steps"),
        ({"same_starts": "no"}, "True or False"),
        ({"policy_loss": "PPO"}, "Did you mean 'ppo'"),
        ({"actor": {"width": 3}}, r"such as Network\(\)"),
        ({"value_range": (5, 1)}, "must rise"),
        ({"value_range": 5}, "pair of numbers"),
        ({"actor": Network(width=10**6)}, "Smaller networks"),
        ({"rollout_length": 10**10}, "shorter rollout"),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(changes, message):
    with pytest.raises(ConfigError, match=message):
        epo_jax.train(Config(**{"env": "CartPole-v1"} | changes), jax.random.key(0))


def test_bad_arguments_are_refused():
    config = Config(env="CartPole-v1")
    for key in (0, jax.random.split(jax.random.key(0))):
        with pytest.raises(ConfigError, match="one key"):
            epo_jax.train(config, key)
    for devices in ([], 2, jax.devices()[:1] * 2):
        with pytest.raises(ConfigError, match="list of different devices"):
            epo_jax.train(config, jax.random.key(0), devices=devices)


def test_a_batch_beyond_memory_is_refused_with_a_size_that_fits():
    config = Config(env="Breakout-MinAtar", num_envs=2**26)
    with pytest.raises(ConfigError, match="GiB") as refusal:
        make_plan(config, 2, memory=2**33)
    fitting = int(re.search(r"num_envs=(\d+) or fewer", str(refusal.value))[1])
    assert make_plan(dataclasses.replace(config, num_envs=fitting), 2, memory=2**33).envs > 64


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("genes", [1, 7, 256])
def test_default_sizes_adapt(devices, genes):
    plan = make_plan(Config(env="CartPole-v1", num_genes=genes, rollout_length=35), devices, 2**33)
    assert 64 <= plan.envs * genes * devices < 64 + genes * devices
    assert plan.minibatches > 4 and plan.envs * 35 % plan.minibatches == 0


def test_floats_are_leaves_and_shapes_are_static():
    def structure(**changes):
        return jax.tree.structure(Config(env="DeepSea-bsuite", **changes))

    assert structure(gamma=0.5, evolution=Evolution(mutation=2)) == structure()
    assert structure(evolution=Evolution(survivors=0.5)) != structure()
    first, again, other = (
        structure(env_kwargs={"action_mapping_key": jax.random.key(seed)}) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("cls", [*Settings.__subclasses__(), Config])
def test_every_field_has_a_line_of_help(cls):
    source = inspect.getsource(cls)
    for name in inspect.get_annotations(cls):
        assert re.search(rf'\n    {name}: [^\n]*\n    """', source), name
