"""`Policy`: a trained agent, as users call it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.agents.genome import Genome
from epo_jax.agents.protocol import Agent, Memory, ParamGroups
from epo_jax.envs import Task
from epo_jax.naming import stored
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.settings import is_tracer


class Policy(struct.PyTreeNode):
    """An agent with its weights, its genes and its environment, as a pytree."""

    agent: Agent = stored("")
    params: ParamGroups = stored("params")
    genome: Genome = stored("")
    fittest: Array = stored("fittest")  # the gene that acts by default: the master, if there is one
    env: Task = stored("env")

    def act(
        self,
        obs: Any,
        memory: Memory | None = None,
        key: Array | None = None,
        gene: Any = None,
        reward: Any = None,
    ) -> tuple[Any, Memory | None]:
        """The action, in the environment's units, and the memory to pass to the next call.

        `obs` is one raw observation or a batch, and may lack keys that the actor does not read.
        Without `key` the action is greedy. `gene` is an index or a vector of your own, or one for
        each observation; the default is the master if there is one, else the fittest. An episode
        starts from `memory=None`. After that a recurrent policy needs the last step's `reward`.
        """
        arrays = self._arrays(obs, "actor")
        action, memory = _act(self, arrays, memory, key, check_gene(self, gene), reward)
        return self.env.typed(action), memory

    def value(
        self, obs: Any, memory: Memory | None = None, gene: Any = None, reward: Any = None
    ) -> Array:
        """The critic's estimate of the discounted return, in reward units."""
        return _value(self, self._arrays(obs, "critic"), memory, check_gene(self, gene), reward)

    def encode(self, obs: Any) -> Array:
        """The encoder's features for one raw observation or a batch."""
        return _encode(self.encoder_only(), self._arrays(obs, "actor"))

    def encoder_only(self) -> "Policy":
        """What to give `train` as `init`, for a run that starts from this encoder alone."""
        encoders = {group: self.params[group] for group in self.agent.encoder_groups}
        if not encoders:
            raise ValueError("This policy has no encoder. Network(encoder='conv') makes one.")
        return self.replace(params=encoders)

    @property
    def genes(self) -> Array | None:
        """[genes, gene size], or None for a population of one."""
        return self.genome.genes

    @property
    def num_genes(self) -> int:
        return self.genome.size

    @property
    def observation_moments(self) -> RunningMoments | None:
        return self.agent.observation_moments

    @property
    def value_range(self) -> ValueRange:
        return self.agent.value_range

    def __repr__(self) -> str:
        batch = getattr(self.fittest, "shape", ())
        weights = sum(getattr(x, "size", 0) for x in jax.tree.leaves(self.params))
        facts = [f"batch={batch}"] * bool(batch) + [f"features={self.env.observations.size}"]
        facts += [
            f"actions={self.env.actions.size}",
            f"weights={weights // max(math.prod(batch), 1)}",
        ]
        facts += [f"genes={self.num_genes}"] if getattr(self.genes, "ndim", 0) >= 2 else []
        return f"Policy({', '.join(facts)})"

    def _arrays(self, obs: Any, role: str) -> list[Any]:
        space = self.env.observations
        arrays = space.arrays(obs, self.agent.needs(role) if len(space.parts) > 1 else space)
        return [jnp.asarray(x) if isinstance(x, list | tuple) else x for x in arrays]


def check_gene(policy: Policy, gene: Any) -> Any:
    """Refuse an index that JAX would silently clamp, and a policy that is really several."""
    if policy.fittest.ndim:
        raise ValueError(
            f"This is a batch of policies, of shape {policy.fittest.shape}. Call it under "
            "jax.vmap, or pick one with jax.tree.map(lambda x: x[0], policy)."
        )
    if gene is None or is_tracer(gene):
        return gene
    gene, size = np.asarray(gene), policy.genome.gene_size
    if gene.dtype.kind == "f" and size and gene.shape[-1:] == (size,):
        return gene
    if gene.dtype.kind not in "iu" or np.any((gene < 0) | (gene >= policy.num_genes)):
        vector = f", or a vector of {size} floats" if size else ""
        raise ValueError(f"gene={gene} must be an index from 0 to {policy.num_genes - 1}{vector}.")
    return gene


def decide(
    policy: Policy, features: Array, memory: Any, key: Array | None, gene: Any, reward: Any
) -> tuple[Array, Memory]:
    """`Policy.act` on flattened observations, with actions as the actor gives them."""
    batch, (genome, memory, features) = _in_columns(policy, features, memory, gene, reward)
    noise = None if key is None else policy.agent.noise(key, 1, features.shape[:2])
    noise = jax.tree.map(lambda x: x[0], noise)
    decision = policy.agent.act(policy.params, genome, memory, features, noise)
    return jax.tree.map(
        lambda x: x.reshape(batch + x.shape[2:]), (decision.action, decision.memory)
    )


def _in_columns(
    policy: Policy, features: Array, memory: Any, gene: Any, reward: Any
) -> tuple[tuple[int, ...], tuple[Genome, Memory, Array]]:
    """The shape of the caller's batch, and the agent's inputs, which start with [rows, genes]."""
    if "actor" not in policy.params:
        raise ValueError("This is an encoder alone, which cannot act. Give it to train as init.")
    gene = policy.fittest if gene is None else gene
    is_vector = jnp.issubdtype(gene.dtype, jnp.floating)
    places = jnp.broadcast_to(policy.fittest, gene.shape[:-1]) if is_vector else gene
    batch = jnp.broadcast_shapes(features.shape[:-1], places.shape)
    places = jnp.broadcast_to(places, batch if places.ndim else ())

    def columns(x: Array) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[-1:]).reshape(-1, places.size, x.shape[-1])

    genome = policy.genome.take(places.ravel())
    if is_vector:
        genome = genome.replace(genes=columns(gene)[0].astype(jnp.float32))
    initial = policy.agent.initial_memory(())
    reads_reward = "reward" in policy.agent.with_reward(initial, jnp.zeros(()))
    if reads_reward and memory is not None and reward is None:
        raise ValueError(
            "A recurrent policy reads the last step's reward. With a memory, pass reward= too."
        )
    memory = {name: (memory or initial)[name].astype(x.dtype) for name, x in initial.items()}
    reward = jnp.asarray(0.0 if reward is None else reward, jnp.float32)
    memory = jax.tree.map(columns, policy.agent.with_reward(memory, reward))
    return batch, (genome, memory, columns(features))


@jax.jit
def _act(
    policy: Policy, arrays: list[Array], memory: Any, key: Array | None, gene: Any, reward: Any
) -> tuple[Any, Memory | None]:
    features = policy.env.observations.flatten(arrays)
    action, memory = decide(policy, features, memory, key, gene, reward)
    return policy.env.actions.to_env(action), memory or None


@jax.jit
def _encode(policy: Policy, arrays: list[Array]) -> Array:
    return policy.agent.encode(policy.params, policy.env.observations.flatten(arrays))


@jax.jit
def _value(policy: Policy, arrays: list[Array], memory: Any, gene: Any, reward: Any) -> Array:
    features = policy.env.observations.flatten(arrays)
    batch, inputs = _in_columns(policy, features, memory, gene, reward)
    return policy.agent.value(policy.params, *inputs).reshape(batch)
