"""From a window of play to the batch that the learner reads."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy, feedback
from epo_jax.algorithms.epo.plan import Plan, largest_divisor
from epo_jax.data.rollout import Trajectory
from epo_jax.networks.memory import RecurrentInput
from epo_jax.ops.advantages import gae


class Batch(struct.PyTreeNode):
    """Axes are [time, environments, columns]: a column for each gene, then any lent to the master.

    In a minibatch without recurrence they are [samples, columns].
    """

    steps: Trajectory
    memory: dict[str, Array]  # each recurrent network's state at the start, with 1 for time
    reward: Array | None = None  # what is learnt from, where that is not the environment's own
    trusted: Array | None = None  # which steps' targets may widen the value range
    notes: dict[str, Any] | None = None  # what each add-on keeps for its loss
    weight: Array | None = None  # of each step in the policy loss, if they differ
    value: Any = None
    advantage: Any = None

    @property
    def rewards(self) -> Array:
        return self.steps.reward if self.reward is None else self.reward

    @property
    def target(self) -> Array:
        return self.value + self.advantage

    def recalls(self) -> dict[str, RecurrentInput]:
        return {role: self.steps.recall(state[0]) for role, state in self.memory.items()}


def estimate(plan: Plan, policy: Policy, batch: Batch) -> tuple[Batch, Array | None]:
    """Values and advantages in reward units. Also returns a recurrent critic's last state."""
    config, steps = plan.config, batch.steps
    terminated = steps.terminated if config.bootstrap_truncated else steps.ended
    values, states = _values(policy, batch, plan.minibatches)
    # Elsewhere the next observation is the next step's, whose value is known, or is not needed.
    unknown = (steps.truncated & ~terminated).at[-1].set(True)
    next_values = _fill_in(policy, jnp.roll(values, -1, axis=0), unknown, steps, states)
    # A lost step says nothing, for better or worse: it is worth what the critic expected.
    lost = steps.lost > 0
    rewards, terminated = jnp.where(lost, values, batch.rewards), terminated | lost
    trace: Any = config.gae_lambda
    if config.master:
        # What followed a lent step counts only as far as the master would have done the same.
        agreement = 1.0 if batch.weight is None else jnp.minimum(jnp.roll(batch.weight, -1, 0), 1)
        own = jnp.arange(values.shape[-1]) < config.pool_size
        trace = jnp.where(own, trace, config.master.trace * agreement)
    advantages = gae(rewards, values, next_values, terminated, steps.truncated, config.gamma, trace)
    last = None if states is None else states[-1, :, : config.pool_size]
    return batch.replace(value=values, advantage=advantages), last


def _values(policy: Policy, batch: Batch, pieces: int) -> tuple[Array, Array | None]:
    """In pieces of about a minibatch, so that valuing needs no more memory than learning."""
    length = len(batch.steps.reward)
    size = largest_divisor(length, length // pieces)

    def value(state: Array | None, piece: Array) -> tuple[Any, Any]:
        steps = jax.tree.map(lambda x: _rows(x, piece * size, size), batch.steps)
        recall = None if state is None else steps.recall(state)
        values, states = policy.given(steps.latent).values(steps.observation, recall)
        return None if states is None else states[-1], (values, states)

    start = batch.memory["critic"][0] if "critic" in batch.memory else None
    found = jax.lax.scan(value, start, jnp.arange(length // size))[1]
    return jax.tree.map(lambda x: x.reshape(length, *x.shape[2:]), found)


def _rows(x: Array, start: Array, count: int) -> Array:
    rows = jax.lax.dynamic_slice_in_dim(x.reshape(len(x), -1), start, count)
    return rows.reshape(count, *x.shape[1:])


def _fill_in(
    policy: Policy, values: Array, unknown: Array, steps: Trajectory, states: Array | None
) -> Array:
    """Value the unknown steps, one of each slot at a time. Most windows have one or two."""
    length, *shape = values.shape
    slots = jnp.arange(values[0].size)

    def fill_earliest(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, unknown = carry
        earliest = unknown.argmax(axis=0)

        def take(x: Array) -> Array:
            rows = x.reshape(values.size, -1)[earliest.ravel() * len(slots) + slots]
            return rows.reshape(*shape, *x.shape[3:])

        step, recall = jax.tree.map(take, steps), None
        if states is not None:
            previous = feedback(policy.env.actions.encode(step.action), step.reward)
            recall = RecurrentInput(take(states), previous)
        found, _ = policy.given(step.latent).values(step.next_observation, recall)
        chosen = unknown & (jnp.arange(length)[:, None, None] == earliest)
        return jnp.where(chosen, found, values), unknown & ~chosen

    return jax.lax.while_loop(lambda carry: carry[1].any(), fill_earliest, (values, unknown))[0]
