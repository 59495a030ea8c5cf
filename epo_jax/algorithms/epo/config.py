"""EPO's settings."""

from typing import Literal

import numpy as np

from epo_jax.envs import EnvSettings
from epo_jax.networks import Network
from epo_jax.ops.genetics import Evolution
from epo_jax.settings import (
    ConfigError,
    Count,
    Finite,
    Fraction,
    NonNegative,
    Positive,
    Several,
    is_tracer,
)


class Config(EnvSettings):
    """Everything that decides a run, apart from its key. Change it with `dataclasses.replace`.

    >>> Config(env="CartPole-v1", total_steps=1e5).total_steps
    100000
    """

    # Sizes
    total_steps: Count = 500_000
    """Environment steps to train for, rounded down to whole generations, and at least one."""
    num_envs: Count | None = None
    """Environments over all genes and devices. None is the first size from 64 that divides."""
    rollout_length: Count = 64
    """Steps that each environment takes in a generation."""
    epochs: Count = 4
    """Passes over a generation's steps."""
    minibatches: Count | None = None
    """Gradient steps in each epoch. None is the largest number up to 8 that divides."""

    # Population
    num_genes: Count = 8
    """Genes that share the actor and critic. 1 is plain PPO."""
    gene_size: Count = 32
    """Numbers in each gene."""
    evolution: Evolution | None = Evolution()
    """The genetic algorithm. None keeps the genes as they were drawn."""
    fitness_episodes: Count = 1
    """Episodes that every environment must finish before fitness is updated."""
    same_starts: bool = True
    """Whether all genes start their episodes from the same states."""

    # Networks
    actor: Network = Network()
    """The actor's shape."""
    critic: Network = Network()
    """The critic's shape."""
    continuous_head: Literal["gaussian", "beta"] = "gaussian"
    """The distribution of continuous actions."""
    temperature: NonNegative = 1.0
    """Above 1 sampled actions are more random, below 1 less, and at 0 greedy."""
    normalize_observations: bool = True
    """Whether networks see observations less their running mean, over their deviation."""
    observation_clip: Positive = 5.0
    """The bound on a normalised observation."""

    # Advantages and losses
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.95
    """GAE's trade between bias, at 0, and variance, at 1."""
    bootstrap_truncated: bool = True
    """Whether value goes on past a time limit. Turn it off where the limit is part of the task."""
    policy_loss: Literal["ppo", "spo", "hpo"] = "ppo"
    """The actor's surrogate loss."""
    clip: Positive = 0.2
    """The surrogate's ε: how far a probability ratio may move from 1."""
    normalize_advantages: bool = True
    """Whether each minibatch's advantages are brought to mean 0 and deviation 1."""
    entropy_weight: NonNegative = 0.01
    """The weight of the entropy bonus."""
    value_loss: Literal["hl_gauss", "mse"] = "hl_gauss"
    """The critic's loss: cross-entropy over bins of value, or squared error."""
    value_bins: Several = 64
    """Bins of the HL-Gauss critic."""
    value_range: tuple[Finite, Finite] | None = None
    """The lowest and highest value that the critic spans. None follows the returns."""
    critic_ema: Fraction | None = None
    """The decay of an averaged copy of the critic that then values the rollouts. None has none."""

    # Optimiser
    learning_rate: NonNegative = 8e-4
    """AdamW's step size."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 over `total_steps`, if it does."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive | None = 1.0
    """The bound on the norm of each network's gradient. None has none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = self.value_range
        if ends is not None and not is_tracer(ends) and np.any(ends[0] >= ends[1]):
            raise ConfigError(f"value_range={ends} must rise, such as (0, 500).")
