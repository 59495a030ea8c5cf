"""Evolutionary Policy Optimization as pure JAX functions."""

from epo_jax.algorithms.epo.config import Config
from epo_jax.networks import Network
from epo_jax.ops.genetics import Evolution
from epo_jax.policy import Policy
from epo_jax.run.evaluate import evaluate
from epo_jax.run.train import Result, build, train
from epo_jax.settings import ConfigError

__all__ = [
    "Config",
    "ConfigError",
    "Evolution",
    "Network",
    "Policy",
    "Result",
    "build",
    "evaluate",
    "train",
]
