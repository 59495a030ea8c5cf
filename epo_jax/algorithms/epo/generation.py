"""One generation of EPO, as one device runs it."""

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.algorithms.epo.fitness import Scores, after_selection, score
from epo_jax.algorithms.epo.learning import Metrics, learn
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.state import State
from epo_jax.algorithms.epo.targets import estimate
from epo_jax.ops.genetics import genetic_step, ranking
from epo_jax.ops.randomness import split_keys
from epo_jax.policy import Policy
from epo_jax.rollout import Window, collect


def step(plan: Plan, state: State) -> tuple[State, Metrics]:
    """Collect, score fitness, estimate advantages, learn, evolve."""
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.generation)
    shared_key, play_key, start_key, learn_key = split_keys(key, 1, 3, plan.axis)
    policy, learner = state.policy, state.learner

    slots, window = collect(policy, state.slots, play_key, plan.config.rollout_length)
    scores, slots, scored = score(plan, state.scores, slots, window, start_key)
    batch = estimate(plan, learner.valuing(policy), window)
    policy, learner, losses = learn(plan, policy, learner, batch, learn_key, state.generation)
    policy = observe(plan, policy, window)
    policy, evolved = evolve(plan, policy, scores, scored, shared_key)

    scores = after_selection(scores, evolved)
    state = State(state.key, state.generation + 1, policy, learner, scores, slots)
    return state, losses | {
        "episode_return": scores.episode_return,
        "fitness": scores.fitness,
        "gene_spread": gene_spread(policy.genes),
        "evolved": evolved,
    }


def observe(plan: Plan, policy: Policy, window: Window) -> Policy:
    """Update the observation statistics: after learning, which must see what acting saw."""
    if policy.observation_moments is None:
        return policy
    moments = policy.observation_moments.update(window.observation, plan.axis)
    return policy.replace(observation_moments=moments)


def evolve(
    plan: Plan, policy: Policy, scores: Scores, scored: Array, key: Array
) -> tuple[Policy, Array]:
    """Select, if fitness has just been `scored`. Every device does so alike, from the same key."""
    evolution, selected = plan.config.evolution, jnp.array(False)
    if policy.genes is None:
        return policy, selected
    genes = policy.genes
    if evolution is not None:
        bred, triggered = genetic_step(key, genes, scores.fitness, evolution)
        selected = scored & triggered & (scores.age >= evolution.every)
        genes = jnp.where(selected, bred, genes)
    return policy.replace(genes=genes, fittest=ranking(scores.fitness)[-1]), selected


def gene_spread(genes: Array | None) -> Array:
    """The deviation between genes, as a root mean square over their coordinates."""
    return jnp.zeros(()) if genes is None else jnp.sqrt(genes.var(axis=0).mean())
