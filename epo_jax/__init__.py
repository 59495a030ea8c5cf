"""Evolutionary Policy Optimization as pure JAX functions."""

from epo_jax.addons import SPR, Augment, Curiosity, Diversity, ShrinkAndPerturb
from epo_jax.algorithms.epo.config import Config, GeneLearning, Master
from epo_jax.algorithms.es.config import Episode, ESConfig
from epo_jax.networks import Network
from epo_jax.ops.genetics import Evolution, Firefly, PowerLaw
from epo_jax.policy import Policy
from epo_jax.run.evaluate import evaluate
from epo_jax.run.train import Result, build, train
from epo_jax.settings import ConfigError

__all__ = [
    "SPR",
    "Augment",
    "Config",
    "ConfigError",
    "Curiosity",
    "Diversity",
    "ESConfig",
    "Episode",
    "Evolution",
    "Firefly",
    "GeneLearning",
    "Master",
    "Network",
    "Policy",
    "PowerLaw",
    "Result",
    "ShrinkAndPerturb",
    "build",
    "evaluate",
    "train",
]
