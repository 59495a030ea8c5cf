"""The master agent (arXiv 2503.19037, after SAPG, arXiv 2407.20230).

Some followers' steps join the batch a second time, as extra columns under the master's gene.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.genome import Genome
from epo_jax.agents.policy import Policy
from epo_jax.data.batch import Batch
from epo_jax.ops.randomness import noise
from epo_jax.population.pool import Pool
from epo_jax.population.protocol import ColumnWeights
from epo_jax.settings import Fraction, Natural, NonNegative, Settings

_MASTER = 0


class Master(Settings):
    """Gene 0 becomes the master: it also learns from the others' steps, and is never replaced."""

    followers: Natural = 1
    """How many other genes, drawn anew in each generation, the master also learns from."""
    weight: NonNegative = 1.0
    """The weight of a follower's step in the master's losses."""
    trace: Fraction = 0.0
    """That step's λ, cut wherever the master would act otherwise. At 0 targets look one ahead."""
    recenter: bool = True
    """Whether ratios clip around the old master's, as in SAPG, or around 1."""
    entropy_weight: NonNegative = 0.005
    """Extra entropy weight for the last gene. It falls evenly to 0 for the master."""


@dataclasses.dataclass(frozen=True)
class PoolWithMaster(Pool):
    master: Master

    @property
    def has_master(self) -> bool:
        return True

    @property
    def own_noise(self) -> bool:
        return True

    def start(self, policy: Policy, key: Array) -> tuple[Policy, None]:
        return policy.replace(fittest=jnp.full_like(policy.fittest, _MASTER)), None

    def reported(self, genome: Genome) -> Array:
        return jnp.arange(self.size) == _MASTER

    def default_gene(self, fitness: Array) -> ArrayLike:
        return _MASTER

    def replaceable(self) -> Array:
        return jnp.arange(self.size) != _MASTER

    def relabel(self, policy: Policy, batch: Batch, gae_lambda: ArrayLike, key: Array) -> Batch:
        if not self.master.followers:
            return batch
        order = jnp.argsort(noise(jax.random.uniform, key, (self.size - 1,)))
        followers = 1 + order[: self.master.followers]
        copies = jax.tree.map(lambda x: x[:, :, followers], batch)
        copies = relabel_for_master(self.master, policy, copies)
        ones = jnp.ones_like(batch.reward)
        batch = batch.replace(importance=ones, trace=gae_lambda * ones)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), batch, copies)

    def by_column(self, genome: Genome) -> Genome:
        return genome.take(jnp.array([*range(self.size), *[_MASTER] * self.master.followers]))

    def column_weights(self, columns: Genome, entropy_weight: ArrayLike) -> ColumnWeights:
        is_copy = np.arange(self.size + self.master.followers) >= self.size
        grade = np.pad(np.linspace(0, 1, self.size, dtype=np.float32), (0, self.master.followers))
        entropy = ~is_copy * (entropy_weight + self.master.entropy_weight * grade)
        return ColumnWeights(jnp.where(is_copy, self.master.weight, 1.0), entropy)


def relabel_for_master(master: Master, policy: Policy, copies: Batch) -> Batch:
    """Followers' steps, as the master learns from them.

    With μ = π_master,old / π_follower,old, clipping π / π_follower,old to μ(1 ± ε) is the same as
    weighting the master's usual loss by μ, which is how all three losses take it.
    """
    steps, importance = copies.trajectory, jnp.ones_like(copies.reward)
    if master.recenter:
        genome = policy.genome.take(jnp.full(master.followers, _MASTER))
        outputs = policy.agent.for_acting().unroll(
            policy.params, genome, copies.first_memory, steps
        )
        log_prob = outputs.distribution.log_prob(steps.action)
        steps, importance = steps.replace(log_prob=log_prob), jnp.exp(log_prob - steps.log_prob)
    # What followed a step counts only as far as the master would have done the same.
    agreement = jnp.minimum(jnp.roll(importance, -1, axis=0), 1)
    return copies.replace(trajectory=steps, importance=importance, trace=master.trace * agreement)
