"""From a window of play to the batch that the learner reads."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.algorithms.epo.plan import Plan, largest_divisor
from epo_jax.ops.advantages import gae
from epo_jax.policy import Policy
from epo_jax.rollout import Window


class Batch(struct.PyTreeNode):
    """Axes are [time, environments, genes] for a generation, [samples, genes] in a minibatch."""

    observation: Array
    action: Array
    log_prob: Array
    advantage: Array
    target: Array


def estimate(plan: Plan, policy: Policy, window: Window) -> Batch:
    """Advantages and value targets, in reward units, by the critic of `policy`."""
    config = plan.config
    terminated = window.terminated if config.bootstrap_truncated else window.ended
    values = _values(policy, window.observation, plan.minibatches)
    # Elsewhere the next observation is the next step's, whose value is known, or is not needed.
    unknown = (window.truncated & ~terminated).at[-1].set(True)
    next_values = _fill_in(policy, jnp.roll(values, -1, axis=0), unknown, window.next_observation)
    advantages = gae(
        window.reward, values, next_values, terminated, window.truncated,
        config.gamma, config.gae_lambda,
    )  # fmt: skip
    return Batch(
        window.observation, window.action, window.log_prob, advantages, advantages + values
    )


def _values(policy: Policy, observations: Array, pieces: int) -> Array:
    """In pieces of about a minibatch, so that valuing needs no more memory than learning."""
    length = len(observations)
    stacked = observations.reshape(
        -1, largest_divisor(length, length // pieces), *observations.shape[1:]
    )
    return jax.lax.map(policy.values, stacked).reshape(observations.shape[:-1])


def _fill_in(policy: Policy, values: Array, unknown: Array, observations: Array) -> Array:
    """Value the unknown steps, one of each slot at a time. Most windows have one or two."""
    times = jnp.arange(len(values))[:, None, None]

    def fill_earliest(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, unknown = carry
        earliest = unknown.argmax(axis=0)
        found = policy.values(jnp.take_along_axis(observations, earliest[None, ..., None], axis=0))
        chosen = unknown & (times == earliest)
        return jnp.where(chosen, found, values), unknown & ~chosen

    return jax.lax.while_loop(lambda carry: carry[1].any(), fill_earliest, (values, unknown))[0]
