"""Pre-training's settings."""

import dataclasses
from typing import Any, Literal, Self

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import AgentSettings
from epo_jax.envs import Task
from epo_jax.settings import ConfigError, Count, Length, Natural, NonNegative

_LATENTS = 128


class PretrainConfig(AgentSettings):
    """Trains the encoder of `actor`, by default convolutions with 128 latents, without reward.

    >>> PretrainConfig(env="Catch-bsuite", method="inverse").resolved().gap
    1
    """

    learns_encoder_alone = True

    method: Literal["vae", "inverse"] = "vae"
    """Redraw a later picture from the latents, or tell the actions between two observations."""
    gap: Natural | None = None
    """Steps between the two observations. None is 0 for "vae", a plain one, and else 1."""
    player: Any = None
    """The policy that plays. None acts at random."""
    total_steps: Length = 200_000
    """Environment steps to train for, rounded down to whole generations, and at least one."""
    num_envs: Count | None = None
    """Environments over all devices. None is the first size from 64 that divides."""
    rollout_length: Count = 32
    """Steps that each environment takes in a generation."""
    epochs: Count = 1
    """Passes over a generation's steps."""
    minibatches: Count | None = None
    """Gradient steps in each epoch. None: the most that divides, up to 16."""
    learning_rate: NonNegative = 1e-3
    """The optimiser's step size."""
    prior_weight: NonNegative = 0.1
    """For "vae": the weight of the KL to a standard normal. At 1, sparse pictures are lost."""
    entropy_weight: NonNegative = 0.01
    """For "inverse": the weight of the bonus for the prediction's entropy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.player, Policy | None):
            raise ConfigError(f"player={self.player!r} must be a policy, such as result.policy.")
        if self.gap == 0 and self.method == "inverse":
            raise ConfigError("gap=0 leaves an inverse model no action to tell. gap=1 would work.")
        if self.gap and self.gap > min(self.rollout_length, 256):
            raise ConfigError(
                f"gap={self.gap} must fit into rollout_length={self.rollout_length}, and be at "
                "most 256. gap=1 would work."
            )

    def resolved(self, env: Task | None = None) -> Self:
        gap = int(self.method == "inverse") if self.gap is None else self.gap
        config = dataclasses.replace(self, actor=self.actor.with_encoder(_LATENTS), gap=gap)
        return AgentSettings.resolved(config.where_auto(normalize_observations=False))
