"""The state of a run, and how it starts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.fitness import Scores, empty_round
from epo_jax.algorithms.epo.learning import Learner
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.record import Record
from epo_jax.algorithms.starting import blank_policy, with_weights
from epo_jax.data.rollout import RolloutState, open_slots, start_keys, with_memory
from epo_jax.networks import Critic
from epo_jax.ops.linalg import unit
from epo_jax.ops.randomness import noise, split_keys
from epo_jax.ops.values import ValueRange


class State(struct.PyTreeNode):
    """Each device has `slots` of its own, and the same copy of everything else."""

    key: Array  # the run's, as raw data; a generation folds its index into it
    generation: Array  # how many are done
    policy: Policy
    best_policy: Policy  # `policy`, or the record's if that is clearly better
    record: Record
    loss_streak: Array  # episodes lost to a NaN since one last came through
    learner: Learner
    scores: Scores
    slots: RolloutState

    @property
    def best_return(self) -> Array:
        return self.record.episode_return


def init(plan: Plan, key: Array, start: Policy | None = None) -> State:
    config = plan.config
    keys = split_keys(jax.random.wrap_key_data(key), 3 + len(config.addons), 1, plan.axis)
    run_key, gene_key, weight_key, *addon_keys, slot_key = keys
    shape = plan.envs, config.pool_size
    starts = start_keys(slot_key, shape, config.same_starts)
    slots = open_slots(plan.env, starts, config.gene_size if config.sampled_latents else 0)
    policy = with_weights(plan, _blank(plan, gene_key), weight_key, slots.observation, start)
    if config.master:
        policy = policy.replace(fittest=jnp.zeros_like(policy.fittest))

    slots, addons = with_memory(slots, policy), {}
    carried: dict[str, Any] = (slots.carried or {}) | empty_round(shape, config.fitness_episodes)
    for (name, addon), addon_key in zip(config.addons.items(), addon_keys, strict=True):
        addons[name], carried[name] = addon.start(addon_key, policy, slots)
    return State(
        key=jax.random.key_data(run_key),
        generation=jnp.zeros((), jnp.int32),
        policy=policy,
        best_policy=policy,
        record=Record.none(policy),
        loss_streak=jnp.zeros((), jnp.float32),
        learner=Learner.start(plan, policy, addons),
        scores=Scores.empty(config.pool_size),
        slots=slots.replace(carried=carried),
    )


def _blank(plan: Plan, key: Array) -> Policy:
    """The policy with its genes and its critic's shape, but no weights."""
    config = plan.config
    shape, genes = (config.pool_size, config.gene_size), None
    if config.sampled_latents:
        genes = jnp.zeros(shape, jnp.float32)  # their mean, which acts unless another is given
    elif config.num_genes > 1:
        draw = config.gene_initializer
        genes = config.gene_scale * (
            draw(key, shape).astype(jnp.float32) if draw else noise(jax.random.normal, key, shape)
        )
        genes = unit(genes) if config.unit_genes else genes
    low, high = jnp.array(config.value_range or (0, 0), jnp.float32)
    return blank_policy(config, plan.env, own_noise=config.master is not None).replace(
        genes=genes,
        critic=Critic(config.critic, config.value_bins if config.value_loss == "hl_gauss" else 1),
        value_range=ValueRange(low, high, fixed=config.value_range is not None),
        temperature=jnp.asarray(config.temperature),
        share_encoder=config.share_encoder,
        sampled_latents=config.sampled_latents,
    )
