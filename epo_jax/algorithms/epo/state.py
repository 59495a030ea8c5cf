"""The state of a run, and how it starts."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.algorithms.epo.fitness import Scores
from epo_jax.algorithms.epo.learning import Learner
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.envs.spaces import Discrete
from epo_jax.networks import Actor, Critic
from epo_jax.networks.layers import new_params
from epo_jax.ops.randomness import noise, split_keys
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.policy import Policy
from epo_jax.rollout import Slots, open_slots, start_keys


class State(struct.PyTreeNode):
    """Each device has `slots` of its own, and the same copy of everything else."""

    key: Array  # the run's, as raw data; a generation folds its index into it
    generation: Array  # how many are done
    policy: Policy
    learner: Learner
    scores: Scores
    slots: Slots


def init(plan: Plan, key: Array) -> State:
    config = plan.config
    run_key, policy_key, slot_key = split_keys(jax.random.wrap_key_data(key), 2, 1, plan.axis)
    shape = plan.envs, config.num_genes
    starts = start_keys(slot_key, shape, config.same_starts)
    slots = open_slots(plan.env, starts)
    policy = new_policy(plan, policy_key, slots.observation)
    return State(
        key=jax.random.key_data(run_key),
        generation=jnp.zeros((), jnp.int32),
        policy=policy,
        learner=Learner.start(plan, policy),
        scores=Scores.empty(config.num_genes),
        slots=slots,
    )


def new_policy(plan: Plan, key: Array, observations: Array) -> Policy:
    """An untrained policy. `observations` are a first sample, [samples, genes, features]."""
    config, env = plan.config, plan.env
    gene_key, actor_key, critic_key = jax.random.split(key, 3)
    genes = None
    if config.num_genes > 1:
        genes = noise(jax.random.normal, gene_key, (config.num_genes, config.gene_size))
    moments = None
    if config.normalize_observations:
        moments = RunningMoments.guess(observations, plan.axis)
    discrete = isinstance(env.actions, Discrete)
    head = "categorical" if discrete else config.continuous_head
    actor = Actor(config.actor, head, env.actions.size)
    critic = Critic(config.critic, config.value_bins if config.value_loss == "hl_gauss" else 1)
    low, high = jnp.array(config.value_range or (0, 0), jnp.float32)
    return Policy(
        params={
            "actor": new_params(actor, actor_key, observations, genes),
            "critic": new_params(critic, critic_key, observations, genes),
        },
        genes=genes,
        fittest=jnp.zeros((), jnp.int32),
        observation_moments=moments,
        observation_clip=jnp.asarray(config.observation_clip),
        value_range=ValueRange(low, high, fixed=config.value_range is not None),
        temperature=jnp.asarray(config.temperature),
        env=env,
        actor=actor,
        critic=critic,
    )
