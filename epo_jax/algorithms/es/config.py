"""The evolution strategies' settings."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax import Array

from epo_jax.algorithms.common import AgentSettings
from epo_jax.settings import ConfigError, Count, Fraction, Length, NonNegative, Positive, Several


class Episode(NamedTuple):
    """One whole episode, as `behavior` gets it. Rows from `length` on are 0."""

    observations: Array  # [time limit, features], flattened, before each step
    actions: Any  # [time limit, ...]
    rewards: Array  # [time limit]
    length: Array
    final_observation: Array


class ESConfig(AgentSettings):
    """Everything that decides a run of evolution strategies, apart from its key.

    >>> ESConfig(env="CartPole-v1", variant="nsra").population
    128
    """

    variant: Literal["es", "ns", "nsr", "nsra"] = "es"
    """Follow reward, novelty, their average, or a mix that shifts to novelty when stuck."""
    generations: Length = 200
    """Gradient steps to take."""
    population: Several = 128
    """Perturbed policies in each generation. They come in mirrored pairs."""
    episodes: Count = 1
    """Episodes that score each perturbed policy. All policies get the same starts."""
    test_episodes: Count = 8
    """Episodes that score the updated policy."""
    max_episode_steps: Count | None = None
    """Where an episode is cut short. None is the time limit, kept from 5,000 to 100,000."""
    slice_size: Several | None = None
    """The most perturbed policies on a device at once. None bounds their memory."""
    sigma: Positive = 0.05
    """The deviation of the perturbations."""
    learning_rate: NonNegative = 0.01
    """AdamW's step size."""

    # Novelty
    behavior: Callable[[Episode], Array] | None = None
    """From an `Episode` to the vector that novelty compares. None is its final observation."""
    meta_population: Count = 3
    """Policies that take turns, for the variants with novelty."""
    neighbors: Count = 10
    """Novelty is the mean distance to this many nearest behaviours in the archive."""
    archive_size: Count = 1024
    """Behaviours that the archive holds. When it is full, the oldest goes."""
    weight_step: Fraction = 0.05
    """For "nsra": how far reward's weight rises at a new best, and falls without one."""
    patience: Count = 50
    """For "nsra": generations without a new best before that weight falls."""
    min_weight: Fraction = 0.0
    """For "nsra": the floor of that weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population % 2:
            raise ConfigError(
                f"population={self.population} must be even, since perturbations come in pairs. "
                f"population={self.population + 1} would work."
            )
        if self.archive_size < self.meta_population:
            raise ConfigError(
                f"archive_size={self.archive_size} must hold the meta-population. "
                f"archive_size={self.meta_population} would work."
            )
