"""The state of a run of EPO, and how it starts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.addons.group import States
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.learning import Learner
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.screening import Screen
from epo_jax.algorithms.starting import first_policy
from epo_jax.algorithms.trainer import Record, State
from epo_jax.data.rollout import RolloutState, staggered_deadlines, start_keys, start_rollout
from epo_jax.naming import stored
from epo_jax.ops.randomness import split_keys
from epo_jax.ops.statistics import RunningMoments
from epo_jax.population.fitness import Round, Scores


class Shared(struct.PyTreeNode):
    learner: Learner = stored("learner")
    addons: States = stored("addons", foreign=True)  # without their `per_env`
    scores: Scores = stored("scores")
    block: RunningMoments = stored("block")  # of the returns that will next challenge the record
    screen: Screen = stored("screen")
    loss_streak: Array = stored("loss_streak")  # episodes lost to a NaN since one came through
    population: Any = stored("population")


class PerDevice(struct.PyTreeNode):
    rollout: RolloutState = stored("rollout")
    round: Round = stored("round")
    addons: dict[str, Any] = stored("addons", foreign=True)  # each one's `per_env`


EPOState = State[Shared, PerDevice]


def joined_addons(state: EPOState) -> States:
    per_env = state.per_device.addons
    return {name: x.replace(per_env=per_env[name]) for name, x in state.shared.addons.items()}


def split_addons(addons: States) -> tuple[States, dict[str, Any]]:
    """What is shared, and what each device has of its own."""
    shared = {name: state.replace(per_env=None) for name, state in addons.items()}
    return shared, {name: state.per_env for name, state in addons.items()}


def first_state(plan: Plan, key: Array, start: Policy | None) -> EPOState:
    names, population, zero = list(plan.addons.members), plan.population, jnp.zeros((), jnp.int32)
    keys = split_keys(jax.random.wrap_key_data(key), 3 + len(names), 1, plan.axis)
    run_key, gene_key, weight_key, *addon_keys, env_key = keys

    agent, genome = plan.new_agent, population.first_genome(gene_key)
    starts = start_keys(env_key, plan.shape, plan.same_starts)
    deadlines, limit = None, plan.env.time_limit
    if plan.config.stagger_episodes and limit is not None:
        deadlines = staggered_deadlines(jax.random.fold_in(env_key, 2**31 - 1), plan.shape, limit)
    rollout = start_rollout(plan.env, agent, genome, starts, deadlines)
    policy = first_policy(plan, agent, genome, weight_key, rollout.observation, start)
    policy, population_state = population.start(policy, jax.random.fold_in(gene_key, 2**31 - 1))
    addons = {
        name: plan.addons.init(name, key, plan.context(policy, zero))
        for name, key in zip(names, addon_keys, strict=True)
    }
    learner, (shared_addons, per_env) = Learner.start(plan, policy, addons), split_addons(addons)
    return State(
        key=jax.random.key_data(run_key),
        generation=zero,
        policy=policy,
        record=Record.none(policy),
        shared=Shared(
            learner=learner,
            addons=shared_addons,
            scores=Scores.empty(population.size),
            block=RunningMoments.empty(),
            screen=Screen.start(policy, learner),
            loss_streak=jnp.zeros((), jnp.float32),
            population=population_state,
        ),
        per_device=PerDevice(rollout, plan.scoring.first_round(plan.shape), per_env),
    )
