"""One generation of ES, NS-ES, NSR-ES or NSRA-ES, as one device runs it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import Metrics, fault, make_optimizer
from epo_jax.algorithms.es.plan import Plan
from epo_jax.algorithms.es.scoring import Outcome, play_members
from epo_jax.algorithms.starting import blank_policy, with_weights
from epo_jax.ops.collectives import device_index, gathered, pooled_sum
from epo_jax.ops.outliers import observation_reach
from epo_jax.ops.randomness import noise
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.strategies import adapt_weight, novelty, pair_weights, tested_return

_REWARD_WEIGHTS = {"es": 1.0, "ns": 0.0, "nsr": 0.5, "nsra": 1.0}


class Members(struct.PyTreeNode):
    """The meta-population. Each array starts with an axis of its policies."""

    params: Any
    optimizer_states: Any
    behavior: Array


class Totals(NamedTuple):
    """Sums over the perturbed policies, of what `Outcome` has for each."""

    steps: Array
    capped: Array
    lost: Array
    seen: Array


class State(struct.PyTreeNode):
    """Every device has the same copy."""

    key: Array  # the run's, as raw data; a generation folds its index into it
    generation: Array  # how many are done
    policy: Policy  # the latest, or the record's if that is better beyond its noise
    best_return: Array
    record_policy: Policy  # the one whose return has the highest lower bound
    lower_bound: Array
    members: Members
    moments: RunningMoments | None
    reach: Array | None  # how far from the mean each feature counts in them, or −1 at first
    archive: Array  # [capacity, behaviour], filled in turn
    reward_weight: Array
    waited: Array  # generations since that weight had cause to move
    slots: None = None  # no episode outlives a generation

    @property
    def best_policy(self) -> Policy:
        return self.policy


def init(plan: Plan, key: Array, start: Policy | None = None) -> State:
    config, env = plan.config, plan.env
    count = 1 if config.variant == "es" else config.meta_population
    keys = jax.random.split(jax.random.wrap_key_data(key), 1 + config.test_episodes + count)
    run_key, episode_keys, weight_keys = keys[0], keys[1:-count], keys[-count:]
    first = env.observations.features(jax.vmap(env.reset)(episode_keys)[1])[:, None]

    def new_policy(key: Array) -> Policy:
        return with_weights(plan, blank_policy(config, env), key, first, start)

    policies = jax.vmap(new_policy)(weight_keys)
    policy = jax.tree.map(lambda x: x[0], policies)
    behavior = jnp.zeros((count, 1), jnp.float32)
    if config.variant != "es":
        behavior = play_members(plan, policy, policies.params, episode_keys).behavior
    capacity = count if config.variant == "es" else config.archive_size
    zero, moments = jnp.zeros((), jnp.int32), policy.observation_moments
    return State(
        key=jax.random.key_data(run_key),
        generation=zero,
        policy=policy,
        best_return=jnp.float32(-jnp.inf),
        record_policy=policy,
        lower_bound=jnp.float32(-jnp.inf),
        members=Members(
            policies.params, jax.vmap(_optimizer(plan).init)(policies.params), behavior
        ),
        moments=moments,
        reach=moments and jnp.full_like(moments.mean, -1),
        archive=jnp.pad(behavior, ((0, capacity - count), (0, 0))),
        reward_weight=jnp.float32(_REWARD_WEIGHTS[config.variant]),
        waited=zero,
    )


def step(plan: Plan, state: State) -> tuple[State, Metrics]:
    """Pick a policy, score its perturbations, follow their ranks, then score and archive it."""
    config = plan.config
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.generation)
    keys = jax.random.split(key, 2 + config.episodes + config.test_episodes)
    (pick_key, noise_key), episode_keys, test_keys = jnp.split(keys, [2, 2 + config.episodes])

    chosen = pick(plan, state, pick_key)
    member = jax.tree.map(lambda x: x[chosen], state.members)
    policy = state.policy.replace(params=member.params, observation_moments=state.moments)
    returns, novelties, totals = explore(plan, state, policy, noise_key, episode_keys)
    ascent = direction(
        plan, policy, noise_key, pair_weights(returns, novelties, state.reward_weight)
    )

    descent = jax.tree.map(jnp.negative, ascent)
    change, optimizer_state = _optimizer(plan).update(
        descent, member.optimizer_states, member.params
    )
    params = optax.apply_updates(member.params, change)
    policy = policy.replace(params=params, observation_moments=_merged(state, totals.seen))
    tested = play_members(plan, policy, jax.tree.map(lambda x: x[None], params), test_keys)
    tested = jax.tree.map(lambda x: x[0], tested)
    state = keep_best(plan, state, policy, tested.returns)
    state = remember(plan, state, policy, chosen, optimizer_state, tested)

    hopeless = jnp.isnan(returns).all() & (tested.lost > 0).all()
    metrics = {
        "episode_return": jnp.nanmean(tested.returns),
        "best_return": state.best_return,
        "population_return": returns.mean(where=jnp.isfinite(returns)),
        "new_steps": totals.steps + tested.steps,
        "capped_episodes": totals.capped + tested.capped,
        "lost_episodes": totals.lost + (tested.lost > 0).sum(),
        "fault": fault(jnp.where(hopeless, tested.lost.max(), 0), (params, state.moments)),
    }
    if novelties is not None:
        mean = novelties.mean(where=jnp.isfinite(novelties))
        metrics |= {"novelty": mean, "reward_weight": state.reward_weight}
    return state, metrics


def pick(plan: Plan, state: State, key: Array) -> Array | int:
    """A member of the meta-population, with probability proportional to its novelty."""
    if plan.config.variant == "es":
        return 0
    novelties = jnp.nan_to_num(_novelty(plan, state, state.members.behavior))
    return jax.random.categorical(key, jnp.log(novelties + 1e-30))


def perturbations(plan: Plan, key: Array, index: Array, size: int) -> tuple[Array, Array]:
    """The numbers of the pairs in this device's slice `index`, and their z, [pairs, size].

    A pair's z depends on its number alone, so it is drawn again instead of being kept or sent.
    """
    first = (device_index(plan.axis) * plan.slices + index) * plan.pairs
    numbers = first + jnp.arange(plan.pairs)
    return numbers, jax.vmap(
        lambda n: noise(jax.random.normal, jax.random.fold_in(key, n), (size,))
    )(numbers)


def explore(
    plan: Plan, state: State, policy: Policy, key: Array, episode_keys: Array
) -> tuple[Array, Array | None, Totals]:
    """All devices' returns and novelties, [pairs, 2], and their totals."""
    config, total = plan.config, plan.config.population // 2
    centre, unravel = ravel_pytree(policy.params)

    def score(index: Array) -> tuple[Any, Any]:
        numbers, z = perturbations(plan, key, index, len(centre))
        vectors = centre + config.sigma * jnp.concatenate([z, -z])
        outcome = play_members(plan, policy, jax.vmap(unravel)(vectors), episode_keys, state.reach)
        novelties = None if config.variant == "es" else _novelty(plan, state, outcome.behavior)
        real = jnp.tile(numbers < total, 2)  # the last slice may be padded
        each = Totals(outcome.steps, outcome.capped, (outcome.lost > 0).sum(axis=1), outcome.seen)
        sums = jax.tree.map(lambda x: x.T.sum(axis=-1, where=real).T, each)
        scores = jnp.nanmean(outcome.returns, axis=1), novelties
        return jax.tree.map(lambda x: x.reshape(2, -1).T, scores), sums

    scores, sums = jax.lax.map(score, jnp.arange(plan.slices))
    returns, novelties = jax.tree.map(
        lambda x: gathered(x.reshape(-1, 2), plan.axis)[:total], scores
    )
    return returns, novelties, pooled_sum(jax.tree.map(lambda x: x.sum(axis=0), sums), plan.axis)


def direction(plan: Plan, policy: Policy, key: Array, weights: Array) -> Any:
    """Σ weight·z over all devices' pairs, clamped to ±1, in the shape of the parameters."""
    centre, unravel = ravel_pytree(policy.params)

    def add(index: Array, total: Array) -> Array:
        numbers, z = perturbations(plan, key, index, len(centre))
        return total + weights.at[numbers].get(mode="fill", fill_value=0) @ z

    total = jax.lax.fori_loop(0, plan.slices, add, jnp.zeros_like(centre))
    return unravel(jnp.clip(pooled_sum(total, plan.axis), -1, 1))


def keep_best(plan: Plan, state: State, policy: Policy, returns: Array) -> State:
    """Compare the updated policy's `returns` with the record, and let NSRA's weight follow."""
    config, (score, error) = plan.config, tested_return(returns)
    if config.variant == "nsra":
        weight, waited = adapt_weight(
            state.reward_weight, state.waited, score > state.best_return,
            config.weight_step, config.patience, config.min_weight,
        )  # fmt: skip
        state = state.replace(reward_weight=weight, waited=waited)
    # The highest of many noisy returns is mostly luck, so a record counts by its lower bound.
    lower_bound = score - 2 * error
    record = jax.lax.cond(
        lower_bound >= state.lower_bound, lambda: policy, lambda: state.record_policy
    )
    return state.replace(
        # Within the noise the later policy wins: it has had longer to grow robust.
        policy=jax.lax.cond(score >= state.lower_bound, lambda: policy, lambda: record),
        best_return=jnp.maximum(score, state.best_return),
        record_policy=record,
        lower_bound=jnp.maximum(lower_bound, state.lower_bound),
    )


def remember(
    plan: Plan, state: State, policy: Policy, chosen: Any, optimizer_state: Any, tested: Outcome
) -> State:
    """Put the updated policy back, and archive its behaviour."""
    config, members = plan.config, state.members
    if (moments := policy.observation_moments) is not None:
        # The perturbed policies share their starts, and so their glitches. Test episodes do not.
        state = state.replace(reach=observation_reach(moments, tested.peaks[None], tested.steps))
    behavior = members.behavior[0]
    if config.variant != "es":
        behavior = tested.behavior
        place = (config.meta_population + state.generation) % config.archive_size
        state = state.replace(archive=state.archive.at[place].set(behavior))
    updated = Members(policy.params, optimizer_state, behavior)
    return state.replace(
        generation=state.generation + 1,
        members=jax.tree.map(lambda x, new: x.at[chosen].set(new), members, updated),
        moments=policy.observation_moments,
    )


def _novelty(plan: Plan, state: State, behaviors: Array) -> Array:
    filled = plan.config.meta_population + state.generation
    return novelty(behaviors, state.archive, filled, plan.config.neighbors)


def _merged(state: State, seen: Array) -> RunningMoments | None:
    if state.moments is None or state.reach is None:
        return None
    seen = jnp.where(state.reach < 0, 0.0, seen)
    shift, square = seen[1:] / jnp.maximum(seen[0], 1)
    return state.moments.merge(shift, jnp.maximum(square - shift**2, 0), seen[0, 0])


def _optimizer(plan: Plan) -> optax.GradientTransformation:
    return make_optimizer(
        plan.config.optimizer, plan.config.learning_rate, plan.config.weight_decay
    )
