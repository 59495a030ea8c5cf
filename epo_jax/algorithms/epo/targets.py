"""Values, advantages and the critic's targets for a batch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import Memory
from epo_jax.agents.trajectory import Trajectory
from epo_jax.algorithms.common import largest_divisor
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.data.batch import Batch
from epo_jax.ops.advantages import gae
from epo_jax.ops.statistics import moments


def estimate(plan: Plan, policy: Policy, batch: Batch) -> tuple[Batch, Memory]:
    """All in reward units. Also returns the recurrent states that valuing ended with."""
    config, steps, population = plan.config, batch.trajectory, plan.population
    policy = policy.replace(
        agent=policy.agent.for_valuing(), genome=population.by_column(policy.genome)
    )
    terminated = steps.terminated if config.bootstrap_truncated else steps.ended_itself
    values, arrivals, memories = _values(policy, batch, plan.minibatches.per_epoch)
    # Elsewhere the next observation is the next step's, whose value is known, or is not needed.
    unknown = (steps.truncated & ~terminated).at[-1].set(True)
    next_values = _fill_in(policy, jnp.roll(arrivals, -1, axis=0), unknown, steps, memories)
    # A lost step says nothing, for better or worse: it is worth what the critic expected.
    lost = steps.lost > 0
    rewards, terminated = jnp.where(lost, values, batch.reward), terminated | lost
    trace = config.gae_lambda if batch.trace is None else batch.trace
    advantages = gae(rewards, values, next_values, terminated, steps.truncated, config.gamma, trace)
    last = {name: x[-1] for name, x in batch.first_columns(memories, population.size).items()}
    return batch.replace(value=values, advantage=advantages), last


def explained_variance(plan: Plan, batch: Batch) -> Array:
    """1 − Var(target − value) / Var(target), over the genes' own steps. NaN if none vary."""
    both = jnp.stack([batch.advantage, batch.target], axis=-1)
    rows = batch.first_columns(both, plan.population.size).reshape(-1, 2)
    unexplained, total = moments(rows, plan.axis)[1]
    return jnp.where(total > 0, 1 - unexplained / total, jnp.nan)


def _values(policy: Policy, batch: Batch, pieces: int) -> tuple[Array, Array, Memory]:
    """Each step's value, the one that the step before bootstraps from, and the memory after it.

    In pieces of about a minibatch, so that valuing needs no more memory than learning.
    """
    length = len(batch.reward)
    size = largest_divisor(length, length // pieces)

    def value(memory: Memory, piece: Array) -> tuple[Memory, Any]:
        steps = jax.tree.map(lambda x: _rows(x, piece * size, size), batch.trajectory)
        outputs = policy.agent.unroll(policy.params, policy.genome, memory, steps)
        memory = memory | {name: x[-1] for name, x in outputs.memory.items()}
        return memory, (policy.value_range.decode(outputs.critic), outputs.arrival, outputs.memory)

    found = jax.lax.scan(value, batch.first_memory, jnp.arange(length // size))[1]
    values, arrivals, memories = jax.tree.map(lambda x: x.reshape(length, *x.shape[2:]), found)
    return values, values if arrivals is None else arrivals, memories


def _rows(x: Array, start: Array, count: int) -> Array:
    rows = jax.lax.dynamic_slice_in_dim(x.reshape(len(x), -1), start, count)
    return rows.reshape(count, *x.shape[1:])


def _fill_in(
    policy: Policy, values: Array, unknown: Array, steps: Trajectory, memories: Memory
) -> Array:
    """Value the unknown steps, one of each environment at a time. Most have one or two."""
    length, *shape = values.shape
    envs = jnp.arange(values[0].size)

    def fill_earliest(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, unknown = carry
        earliest = unknown.argmax(axis=0)

        def take(x: Array) -> Array:
            rows = x.reshape(values.size, -1)[earliest.ravel() * len(envs) + envs]
            return rows.reshape(*shape, *x.shape[3:])

        memory, step = jax.tree.map(take, (memories, steps))
        found = policy.agent.next_value(policy.params, policy.genome, memory, step)
        chosen = unknown & (jnp.arange(length)[:, None, None] == earliest)
        return jnp.where(chosen, found, values), unknown & ~chosen

    return jax.lax.while_loop(lambda carry: carry[1].any(), fill_earliest, (values, unknown))[0]
