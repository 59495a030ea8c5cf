"""One generation of EPO, as one device runs it."""

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import Metrics, fault
from epo_jax.algorithms.epo import hooks, screening
from epo_jax.algorithms.epo.fitness import Scores, after_selection, score
from epo_jax.algorithms.epo.learning import learn, trainable
from epo_jax.algorithms.epo.master import by_column, relabel_for_master
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.record import challenge
from epo_jax.algorithms.epo.state import State
from epo_jax.algorithms.epo.targets import Batch, estimate
from epo_jax.data.rollout import RolloutState, collect
from epo_jax.ops.genetics import genetic_step, ranking
from epo_jax.ops.linalg import unit
from epo_jax.ops.randomness import split_keys


def step(plan: Plan, state: State) -> tuple[State, Metrics]:
    """Collect, add intrinsic reward, score fitness, estimate advantages, learn, evolve."""
    config, generation = plan.config, state.generation
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), generation)
    keys = split_keys(key, 3, 4, plan.axis)
    lend_key, evolve_key, finish_key, play_key, read_key, start_key, learn_key = keys

    policy, learner = screening.resume_trial(state.policy, state.learner)
    slots, window = collect(policy, state.slots, play_key, config.rollout_length)
    batch = Batch(window, memories(state.slots))
    learner, batch = screening.screen(plan, state.policy.value_range, learner, batch)
    learner, slots, batch = hooks.read(plan, policy, learner, slots, batch, read_key)
    scores, slots, scored = score(plan, state.scores, slots, window, start_key)
    batch = relabel_for_master(config, policy, batch, lend_key)
    batch, critic_memory = estimate(plan, by_column(config, learner.valuing(policy)), batch)
    policy, learner, losses = learn(plan, policy, learner, batch, learn_key, generation)
    policy = screening.observe(plan, policy, window)
    policy, evolved = evolve(plan, policy, scores, scored, generation, evolve_key)
    policy, learner = hooks.finish(plan, policy, learner, slots, evolved, generation, finish_key)
    policy, learner = screening.settle(plan, policy, learner, batch, state)

    learnt = losses, trainable(plan, policy, learner.addons), policy.observation_moments
    record = challenge(plan, state.record, state.policy, window)
    lost, loss_streak, env_fault = screening.count_losses(plan, state.loss_streak, window)
    state = state.replace(
        generation=generation + 1,
        policy=policy,
        best_policy=record.best(policy),
        record=record,
        loss_streak=loss_streak,
        learner=learner,
        scores=after_selection(scores, evolved),
        slots=slots.replace(carried={**(slots.carried or {}), "critic": critic_memory}),
    )
    return state, losses | {
        "episode_return": scores.episode_return,
        "fitness": scores.fitness,
        "gene_spread": gene_spread(policy.genes),
        "evolved": evolved,
        "value_low": policy.value_range.low,
        "value_high": policy.value_range.high,
        "lost_episodes": lost,
        "fault": fault(env_fault, learnt),
    }


def memories(slots: RolloutState) -> dict[str, Array]:
    """The recurrent networks' states, with an axis of one for time."""
    states = {"actor": slots.memory, "critic": (slots.carried or {})["critic"]}
    return {role: state[None] for role, state in states.items() if state is not None}


def evolve(
    plan: Plan, policy: Policy, scores: Scores, scored: Array, generation: Array, key: Array
) -> tuple[Policy, Array]:
    """Select, if fitness has just been `scored`. Every device does so alike, from the same key."""
    config, genes, selected = plan.config, policy.genes, jnp.array(False)
    if genes is None or config.sampled_latents:
        return policy, selected
    if (evolution := config.evolution) is not None:
        done, period = generation + 1, evolution.migrate_every
        migration = done // period > (done - scores.age) // period
        bred, triggered = genetic_step(key, genes, scores.fitness, evolution, migration)
        selected = scored & triggered & (scores.age >= evolution.every)
        changed = selected & (bred != genes).any(axis=1)
        if config.master:
            changed = changed.at[0].set(False)
        genes = jnp.where(changed[:, None], unit(bred) if config.unit_genes else bred, genes)
    if not config.master:
        fittest = jnp.where(scored, ranking(scores.fitness)[-1], policy.fittest)
        policy = policy.replace(fittest=fittest.astype(jnp.int32))
    return policy.replace(genes=genes), selected


def gene_spread(genes: Array | None) -> Array:
    """The deviation between genes, as a root mean square over their coordinates."""
    return jnp.zeros((), jnp.float32) if genes is None else jnp.sqrt(genes.var(axis=0).mean())
