"""Which critic values the rollouts: the latest, or a moving average of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.naming import stored
from epo_jax.ops.values import ValueRange


class CriticCopy(struct.PyTreeNode):
    params: ParamGroups = stored("params")
    value_range: ValueRange = stored("value_range")  # weights mean nothing without it

    @classmethod
    def of(cls, policy: Policy) -> "CriticCopy":
        groups = policy.agent.groups_of("critic")
        return cls({group: policy.params[group] for group in groups}, policy.value_range)


class LatestCritic:
    """It needs no state."""

    def init(self, policy: Policy) -> Any:
        return None

    def update(self, state: Any, policy: Policy, updates: Array) -> Any:
        """After gradient step number `updates`, counted from 0."""
        return state

    def edit(self, state: Any, change: Callable[[CriticCopy], CriticCopy]) -> Any:
        """Follow a change to the critic that is no gradient step."""
        return state

    def valuing(self, state: Any, policy: Policy) -> Policy:
        return policy


@dataclasses.dataclass(frozen=True)
class AveragedCritic(LatestCritic):
    decay: ArrayLike

    def init(self, policy: Policy) -> CriticCopy:
        return CriticCopy.of(policy)

    def update(self, state: CriticCopy, policy: Policy, updates: Array) -> CriticCopy:
        return moving_average(state, CriticCopy.of(policy), updates, self.decay)

    def edit(self, state: CriticCopy, change: Callable[[CriticCopy], CriticCopy]) -> CriticCopy:
        return change(state)

    def valuing(self, state: CriticCopy, policy: Policy) -> Policy:
        agent = policy.agent.replace(value_range=state.value_range)
        return policy.replace(agent=agent, params=policy.params | state.params)


def moving_average(average: Any, current: Any, updates: Array, decay: ArrayLike) -> Any:
    """The average after gradient step number `updates`, counted from 0.

    It moves every tenth step. Up to step 100 it copies; then its decay rises as
    1 − (updates − 99)^(−2/3), until it reaches `decay`.
    """
    rate = jnp.maximum(1 - decay, jnp.maximum(updates - 99, 1) ** (-2 / 3))
    rate = jnp.where(updates % 10 == 0, rate, 0.0).astype(jnp.float32)
    return optax.incremental_update(current, average, rate)
