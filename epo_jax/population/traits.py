"""Traits: what a gene inherits besides its numbers, and what makes it an explorer."""

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.genome import Genome
from epo_jax.ops.randomness import noise
from epo_jax.settings import Fraction, NonNegative, Settings

_MUTATION = 0.3  # the deviation of a trait's logarithm


class Traits(Settings):
    """Genes are copies of one policy while its returns vary, and explorers once they are flat."""

    curiosity: Fraction = 0.9
    """The most that an explorer's advantages follow novelty, in place of the reward."""
    entropy: NonNegative = 0.1
    """The most that an explorer adds to `entropy_weight`."""
    flat: NonNegative = 0.03
    """Returns are flat when their deviation is at most this share of the run's progress."""
    patience: Fraction = 0.05
    """The share of the run for which flat returns must not have risen, before genes explore."""
    margin: NonNegative = 0.1
    """Exploring ends when a gene clearly beats the flat return by this share of that progress."""
    until: Fraction = 0.8
    """The share of the run after which all genes serve one policy again."""

    @property
    def any(self) -> Array:
        """Whether an explorer would differ from a plain gene."""
        return jnp.asarray(self.curiosity + self.entropy > 0)

    def graded(self, strength: Array) -> dict[str, Array]:
        """Each gene's traits, at a `strength` from 0 to 1."""
        return {"curiosity": strength * self.curiosity, "entropy": strength * self.entropy}

    def mutated(self, traits: dict[str, Array], key: Array) -> dict[str, Array]:
        most = self.graded(jnp.ones((), jnp.float32))
        shape = len(most), len(traits["curiosity"])
        factors = jnp.exp(_MUTATION * noise(jax.random.normal, key, shape))
        return {
            name: jnp.minimum(traits[name] * factor, most[name])
            for name, factor in zip(most, factors, strict=True)
        }


def explores(genome: Genome) -> Array:
    """Which genes have any trait."""
    assert genome.traits is not None
    return jnp.stack(list(genome.traits.values())).any(axis=0)
