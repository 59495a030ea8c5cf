"""Evolutionary Policy Optimization as pure JAX functions."""

from epo_jax import wrappers
from epo_jax.addons import (
    SPR,
    VAE,
    AddOn,
    AddOnOutput,
    AddOnState,
    Augment,
    Context,
    Curiosity,
    Diversity,
    ShrinkAndPerturb,
)
from epo_jax.agents.option_critic import Options
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.es.config import Episode, ESConfig
from epo_jax.algorithms.pretrain.config import PretrainConfig
from epo_jax.algorithms.sac.config import SACConfig
from epo_jax.analysis.comparison import Comparison, compare
from epo_jax.envs import Environment, TimeStep
from epo_jax.interop.exporting import export
from epo_jax.interop.importing import import_torch
from epo_jax.networks import Network
from epo_jax.ops.genetics import Evolution, Firefly, PowerLaw
from epo_jax.population.master import Master
from epo_jax.population.pool import GeneLearning
from epo_jax.population.traits import Traits
from epo_jax.presets import preset
from epo_jax.run.building import build
from epo_jax.run.evaluate import evaluate
from epo_jax.run.loading import load, load_policy
from epo_jax.run.loop import NonFiniteError
from epo_jax.run.sweeps import sweep
from epo_jax.run.train import Result, train
from epo_jax.settings import ConfigError
from epo_jax.store.policy_file import save
from epo_jax.viz.plots import plot
from epo_jax.viz.reconstructions import plot_reconstructions
from epo_jax.viz.rendering import render

__all__ = [
    "SPR",
    "VAE",
    "AddOn",
    "AddOnOutput",
    "AddOnState",
    "Augment",
    "Comparison",
    "Config",
    "ConfigError",
    "Context",
    "Curiosity",
    "Diversity",
    "ESConfig",
    "Environment",
    "Episode",
    "Evolution",
    "Firefly",
    "GeneLearning",
    "Master",
    "Network",
    "NonFiniteError",
    "Options",
    "Policy",
    "PowerLaw",
    "PretrainConfig",
    "Result",
    "SACConfig",
    "ShrinkAndPerturb",
    "TimeStep",
    "Traits",
    "build",
    "compare",
    "evaluate",
    "export",
    "import_torch",
    "load",
    "load_policy",
    "plot",
    "plot_reconstructions",
    "preset",
    "render",
    "save",
    "sweep",
    "train",
    "wrappers",
]
