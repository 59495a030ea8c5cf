"""The optimisers, and the critic's moving average."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from epo_jax.algorithms.common import make_optimizer
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.plan import Plan

Tree = TypeVar("Tree")


def scheduled(plan: Plan, generation: ArrayLike, pace: Array) -> Array:
    """The factor on all step sizes at the start of a generation. `pace` is the last one."""
    progress = jnp.minimum(generation / plan.generations, 1).astype(jnp.float32)
    falling = {"linear": 1 - progress, "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2}
    return falling.get(plan.config.schedule, pace)


def adapted(config: Config, pace: Array, kl: Array) -> Array:
    """The factor after an epoch with this mean KL. It keeps the actor's rate in [1e-6, 1e-2]."""
    pace = jnp.where(kl > 2 * config.kl_target, pace / 1.5, pace)
    pace = jnp.where(kl < config.kl_target / 2, pace * 1.5, pace)
    rate = jnp.maximum(config.learning_rate, 1e-12)
    return jnp.clip(pace, 1e-6 / rate, 1e-2 / rate)


def optimizer(config: Config, part: str) -> optax.GradientTransformation:
    """The optimiser of a network, of the genes or of an add-on. Each clips its own gradient."""
    settings: Any = config.gene_learning if part == "genes" else config.addons.get(part, config)
    rate, decay, own = settings.learning_rate, settings.weight_decay, config.optimizer
    if part.startswith("critic"):
        rate = rate if config.critic_learning_rate is None else config.critic_learning_rate
        decay = decay if config.critic_weight_decay is None else config.critic_weight_decay
    if settings is not config:
        own = None  # they have rates and decays of their own, which only AdamW would honour
    max_norm = config.max_grad_norm if getattr(settings, "clipped", True) else None
    return make_optimizer(own, rate, decay, max_norm)


def moving_average(average: Tree, current: Tree, updates: Array, decay: ArrayLike) -> Tree:
    """The average after gradient step number `updates`, counted from 0.

    It moves every tenth step. Up to step 100 it copies; then its decay rises as
    1 − (updates − 99)^(−2/3), until it reaches `decay`.
    """
    rate = jnp.maximum(1 - decay, jnp.maximum(updates - 99, 1) ** (-2 / 3))
    rate = jnp.where(updates % 10 == 0, rate, 0.0).astype(jnp.float32)
    return jax.tree.map(lambda old, new: (1 - rate) * old + rate * new, average, current)
