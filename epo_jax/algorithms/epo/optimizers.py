"""The optimisers, and the critic's moving average."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from epo_jax.algorithms.epo.plan import Plan

Tree = TypeVar("Tree")

_SCHEDULES = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
}


def learning_rate(plan: Plan, generation: ArrayLike) -> Array:
    progress = jnp.minimum(generation / plan.generations, 1).astype(jnp.float32)
    return plan.config.learning_rate * _SCHEDULES[plan.config.schedule](progress)


def optimizer(plan: Plan, generation: ArrayLike) -> optax.GradientTransformation:
    """AdamW for one network, after clipping that network's gradient."""
    config = plan.config
    steps = [optax.adamw(learning_rate(plan, generation), weight_decay=config.weight_decay)]
    if config.max_grad_norm is not None:
        steps.insert(0, optax.clip_by_global_norm(config.max_grad_norm))
    # On one long vector it is a few kernels to compile and launch, not a few for every layer.
    return optax.flatten(optax.chain(*steps))


def moving_average(average: Tree, current: Tree, updates: Array, decay: ArrayLike) -> Tree:
    """The average after gradient step number `updates`, counted from 0.

    It moves every tenth step. Up to step 100 it copies; then its decay rises as
    1 − (updates − 99)^(−2/3), until it reaches `decay`.
    """
    rate = jnp.maximum(1 - decay, jnp.maximum(updates - 99, 1) ** (-2 / 3))
    rate = jnp.where(updates % 10 == 0, rate, 0.0).astype(jnp.float32)
    return jax.tree.map(lambda old, new: (1 - rate) * old + rate * new, average, current)
