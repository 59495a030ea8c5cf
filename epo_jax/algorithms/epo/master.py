"""The master agent (arXiv 2503.19037, after SAPG, arXiv 2407.20230).

Some followers' steps join the batch a second time, as extra columns under the master's gene.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.targets import Batch
from epo_jax.ops.randomness import noise


def by_column(config: Config, policy: Policy) -> Policy:
    """The policy with a gene for each column of the batch."""
    if config.master is None:
        return policy
    return policy.select(jnp.array([*range(config.num_genes), *[0] * config.master.followers]))


def relabel_for_master(config: Config, policy: Policy, batch: Batch, key: Array) -> Batch:
    """Add the steps of followers that are drawn uniformly.

    With μ = π_master,old / π_follower,old, clipping π / π_follower,old to μ(1 ± ε) is the same as
    weighting the master's usual loss by μ, which is how all three losses take it.
    """
    master = config.master
    if master is None or not master.followers:
        return batch
    order = jnp.argsort(noise(jax.random.uniform, key, (config.num_genes - 1,)))
    lent = jax.tree.map(lambda x: x[:, :, 1 + order[: master.followers]], batch)
    if master.recenter:
        steps, lender = lent.steps, policy.select(jnp.zeros(master.followers, int))
        actor = lender.run(steps.observation, lent.recalls(), only="actor")["actor"]
        log_prob = actor.output.log_prob(steps.action)
        batch = batch.replace(weight=jnp.ones_like(batch.steps.log_prob))
        lent = lent.replace(
            steps=steps.replace(log_prob=log_prob), weight=jnp.exp(log_prob - steps.log_prob)
        )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), batch, lent)


def column_weights(config: Config) -> tuple[ArrayLike, ArrayLike]:
    """Each column's weight in the losses, and in the entropy bonus."""
    master = config.master
    if master is None:
        return 1.0, config.entropy_weight
    genes = config.num_genes
    own = np.arange(genes + master.followers) < genes
    grade = np.pad(np.linspace(0, 1, genes, dtype=np.float32), (0, master.followers))
    entropy = own * (config.entropy_weight + master.entropy_weight * grade)
    return jnp.where(own, 1.0, master.weight), entropy
