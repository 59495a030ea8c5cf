"""A trained agent: the networks with their weights, genes and statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.envs import Environment
from epo_jax.networks import Actor, Critic
from epo_jax.ops.distributions import Distribution
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.settings import is_tracer


class Policy(struct.PyTreeNode):
    """Everything needed to act, as a pytree. Training acts and learns through it too."""

    params: dict[str, Any]  # under "actor" and "critic"
    genes: Array | None  # [genes, gene size], or None for a population of one
    fittest: Array
    observation_moments: RunningMoments | None
    observation_clip: Array
    value_range: ValueRange
    temperature: Array
    env: Environment
    actor: Actor = struct.field(pytree_node=False)
    critic: Critic = struct.field(pytree_node=False)

    @property
    def num_genes(self) -> int:
        return 1 if self.genes is None else self.genes.shape[-2]

    def act(
        self, obs: Any, memory: Any = None, key: Array | None = None, gene: Any = None
    ) -> tuple[Array, Any]:
        """The action, in the environment's units, and the memory to pass to the next call.

        `obs` is one raw observation or a batch. Without `key` the action is greedy. `gene` is an
        index, or one for each observation; the default is the fittest.
        """
        return _act(self, self._arrays(obs), key, self.check_gene(gene)), memory

    def value(self, obs: Any, memory: Any = None, gene: Any = None) -> Array:
        """The critic's estimate of the discounted return, in reward units."""
        return _value(self, self._arrays(obs), self.check_gene(gene))

    def check_gene(self, gene: Any) -> Any:
        """Refuse an index that JAX would silently clamp, and a policy that is really several."""
        if self.fittest.ndim:
            raise ValueError(
                f"This is a batch of policies, of shape {self.fittest.shape}. Call it under "
                "jax.vmap, or pick one with jax.tree.map(lambda x: x[0], policy)."
            )
        if gene is None or is_tracer(gene):
            return gene
        gene = np.asarray(gene)
        if gene.dtype.kind not in "iu" or np.any((gene < 0) | (gene >= self.num_genes)):
            raise ValueError(f"gene={gene} must be an index from 0 to {self.num_genes - 1}.")
        return gene

    # Below, `features` are flattened observations, [..., genes, features].

    def distribution(self, features: Array) -> Distribution:
        # Temperature 0 acts greedily, and has no density: its actions are scored at 1.
        temperature = jnp.where(self.temperature > 0, self.temperature, 1.0)
        variables = {"params": self.params["actor"]}
        return self.actor.apply(variables, self.normalize(features), self.genes, temperature)

    def sample(self, features: Array, key: Array) -> tuple[Array, Array]:
        """Actions before scaling to the environment's bounds, and their log-probabilities."""
        distribution = self.distribution(features)
        actions = jnp.where(self.temperature > 0, distribution.sample(key), distribution.greedy())
        return actions, distribution.log_prob(actions)

    def critic_outputs(self, features: Array) -> Array:
        variables = {"params": self.params["critic"]}
        return self.critic.apply(variables, self.normalize(features), self.genes)

    def values(self, features: Array) -> Array:
        return self.value_range.decode(self.critic_outputs(features))

    def normalize(self, features: Array) -> Array:
        if self.observation_moments is None:
            return features
        limit = self.observation_clip
        return jnp.clip(self.observation_moments.normalize(features), -limit, limit)

    def _arrays(self, obs: Any) -> list[Any]:
        arrays = self.env.observations.arrays(obs)
        return [jnp.asarray(x) if isinstance(x, list | tuple) else x for x in arrays]


def _by_gene(policy: Policy, arrays: list[Array], gene: Any) -> tuple[Policy, Array, tuple]:
    """The policy with only the genes asked for, their features, and the batch's shape."""
    features = policy.env.observations.flatten(arrays)
    batch = features.shape[:-1]
    gene = policy.fittest if gene is None else gene
    if gene.ndim:
        batch = jnp.broadcast_shapes(batch, gene.shape)
        gene = jnp.broadcast_to(gene, batch)
        features = jnp.broadcast_to(features, batch + features.shape[-1:])
    if policy.genes is not None:
        policy = policy.replace(genes=policy.genes[gene.ravel()])
    return policy, features.reshape(-1, gene.size, features.shape[-1]), batch


@jax.jit
def _act(policy: Policy, arrays: list[Array], key: Array | None, gene: Any) -> Array:
    policy, features, batch = _by_gene(policy, arrays, gene)
    if key is None:
        actions = policy.replace(temperature=1.0).distribution(features).greedy()
    else:
        actions, _ = policy.sample(features, key)
    return policy.env.actions.to_env(actions.reshape(batch + actions.shape[2:]))


@jax.jit
def _value(policy: Policy, arrays: list[Array], gene: Any) -> Array:
    policy, features, batch = _by_gene(policy, arrays, gene)
    return policy.values(features).reshape(batch)
