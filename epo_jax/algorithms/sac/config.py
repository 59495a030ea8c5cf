"""Discrete SAC's settings."""

import dataclasses
from typing import Literal, Self

from epo_jax.algorithms.common import AgentSettings, is_game_screen
from epo_jax.algorithms.evaluation import Evaluated
from epo_jax.envs import Task
from epo_jax.networks import Network
from epo_jax.settings import ConfigError, Count, Fraction, Length, NonNegative, Positive

_LATENTS = 50


class SACConfig(Evaluated, AgentSettings):
    """Everything that decides a run of discrete SAC, apart from its key.

    >>> SACConfig(env="Catch-bsuite", decoder="deterministic").resolved().critic.latents
    50
    """

    total_steps: Length = 150_000
    """Environment steps to train for, rounded down to whole generations, and at least one."""
    num_envs: Count | None = None
    """Environments over all devices. None is the first size from 16 that divides."""
    rollout_length: Count = 16
    """Steps that each environment takes in a generation."""
    updates: Count = 64
    """Gradient steps in each generation."""
    batch_size: Count = 128
    """Steps that each of them draws from the buffer, over all devices, rounded up to divide."""
    buffer_size: Count = 100_000
    """Steps that the replay buffer holds over all devices, rounded up to whole generations."""
    critic: Network = Network()
    """The shape of each of the two Q networks."""
    gamma: Fraction = 0.99
    """The discount."""
    tau: Fraction = 0.02
    """How far the slow Q networks move towards the others after each gradient step."""
    learning_rate: NonNegative = 3e-3
    """The optimiser's step size."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """Whether that step size stays, or falls to 0 over `total_steps`."""
    entropy_target: Fraction = 0.6
    """The entropy that α steers to, as a share of that of a uniform choice of legal actions."""
    initial_alpha: Positive = 0.1
    """The first weight of entropy, in reward units."""
    alpha_learning_rate: NonNegative = 0.003
    """The step size of ln α."""
    decoder: Literal["deterministic", "variational"] | None = None
    """SAC-AE's, which also trains the encoder. Networks without an encoder get one."""
    latent_weight: NonNegative = 1e-6
    """With a decoder: the weight of half the latents' squared length, or of their KL."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for role, network in (("actor", self.actor), ("critic", self.critic)):
            if network.memory:
                raise ConfigError(
                    f"{role}.memory={network.memory!r} needs sequences, and SAC replays single "
                    "steps. memory=None under wrappers.FrameStack would work."
                )

    def resolved(self, env: Task | None = None) -> Self:
        networks = [x.where_auto(layer_norm=x.torso == "mlp") for x in (self.actor, self.critic)]
        actor, critic = (x.with_encoder(_LATENTS) if self.decoder else x for x in networks)
        config = self.where_auto(normalize_observations=not is_game_screen(env or self.make_env()))
        return AgentSettings.resolved(dataclasses.replace(config, actor=actor, critic=critic))
