"""ES, NS-ES, NSR-ES and NSRA-ES as a `Trainer`: one generation, as one device runs it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from epo_jax.agents.genome import Genome
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import fault
from epo_jax.algorithms.es.plan import Plan
from epo_jax.algorithms.es.scoring import Outcome, play_members
from epo_jax.algorithms.optimizers import make_optimizer
from epo_jax.algorithms.starting import actor_only, first_policy
from epo_jax.algorithms.trainer import Metrics, Record, State
from epo_jax.envs import info
from epo_jax.naming import stored
from epo_jax.ops.collectives import device_index, gathered, pooled_sum
from epo_jax.ops.outliers import observation_reach
from epo_jax.ops.randomness import generation_key, noise
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.strategies import adapt_weight, novelty, pair_weights, tested_return

_REWARD_WEIGHTS = {"es": 1.0, "ns": 0.0, "nsr": 0.5, "nsra": 1.0}


class Members(struct.PyTreeNode):
    """The meta-population. Each array starts with an axis of its policies."""

    params: Any = stored("params")
    optimizer_states: Any = stored("optimizer", foreign=True)
    behavior: Array = stored("behavior")


class Totals(NamedTuple):
    """Sums over the perturbed policies, of what `Outcome` has for each."""

    steps: Array
    capped: Array
    lost: Array
    seen: Array


class Search(struct.PyTreeNode):
    members: Members = stored("members")
    moments: RunningMoments | None = stored("moments")
    # How far from the mean each feature counts in them, or −1 at first.
    reach: Array | None = stored("reach")
    archive: Array = stored("archive")  # [capacity, behaviour], filled in turn
    reward_weight: Array = stored("reward_weight")
    waited: Array = stored("waited")  # generations since that weight had cause to move


ESState = State[Search, None]
"""No episode outlives a generation. Its policy is the latest, or the record's if that stands."""


class ES(Plan):
    name = "es"

    def init(self, key: Array, start: Policy | None = None) -> ESState:
        config, env = self.config, self.env
        count = 1 if config.variant == "es" else config.meta_population
        keys = jax.random.split(jax.random.wrap_key_data(key), 1 + config.test_episodes + count)
        run_key, episode_keys, weight_keys = keys[0], keys[1:-count], keys[-count:]
        first = jax.vmap(env.reset)(episode_keys)[1][:, None]

        def new_policy(key: Array) -> Policy:
            return first_policy(self, actor_only(config, env), Genome(), key, first, start)

        policies = jax.vmap(new_policy)(weight_keys)
        policy, params = jax.tree.map(lambda x: x[0], policies), policies.params
        behavior = jnp.zeros((count, 1), jnp.float32)
        if config.variant != "es":
            behavior = play_members(self, policy.agent, params, episode_keys).behavior
        capacity = count if config.variant == "es" else config.archive_size
        zero, moments = jnp.zeros((), jnp.int32), policy.observation_moments
        search = Search(
            members=Members(params, jax.vmap(_optimizer(self).init)(params), behavior),
            moments=moments,
            reach=moments and jnp.full_like(moments.mean, -1),
            archive=jnp.pad(behavior, ((0, capacity - count), (0, 0))),
            reward_weight=jnp.float32(_REWARD_WEIGHTS[config.variant]),
            waited=zero,
        )
        return State(jax.random.key_data(run_key), zero, policy, Record.none(policy), search, None)

    def step(self, state: ESState) -> tuple[ESState, Metrics]:
        config, search = self.config, state.shared
        count = 2 + config.episodes + config.test_episodes
        keys = jax.random.split(generation_key(state.key, state.generation), count)
        (pick_key, noise_key), episode_keys, test_keys = jnp.split(keys, [2, 2 + config.episodes])

        # Pick a policy, and score its perturbations.
        chosen = pick(self, state, pick_key)
        member = jax.tree.map(lambda x: x[chosen], search.members)
        policy = _with(state.policy, member.params, search.moments)
        returns, novelties, totals = explore(self, state, policy, noise_key, episode_keys)

        # Follow their ranks.
        weights = pair_weights(returns, novelties, search.reward_weight)
        descent = jax.tree.map(jnp.negative, direction(self, policy, noise_key, weights))
        update = _optimizer(self).update
        change, optimizer_state = update(descent, member.optimizer_states, member.params)
        params = optax.apply_updates(member.params, change)
        policy = _with(policy, params, _merged(search, totals.seen))

        # Score the new policy, and archive it.
        tested = play_members(
            self, policy.agent, jax.tree.map(lambda x: x[None], params), test_keys
        )
        tested = jax.tree.map(lambda x: x[0], tested)
        state = keep_best(self, state, policy, tested.returns)
        state = remember(self, state, policy, chosen, optimizer_state, tested)

        hopeless = jnp.isnan(returns).all() & (tested.lost > 0).all()
        env_fault = jnp.where(hopeless, tested.lost.max(), 0)
        metrics = {
            "episode_return": jnp.nanmean(tested.returns),
            "episode_length": jnp.asarray(tested.steps / config.test_episodes, jnp.float32),
            "best_return": state.best_return,
            "population_return": returns.mean(where=jnp.isfinite(returns)),
            "new_steps": totals.steps + tested.steps,
            "capped_episodes": totals.capped + tested.capped,
            "lost_episodes": totals.lost + (tested.lost > 0).sum(),
            "fault": fault(env_fault, (params, policy.observation_moments)),
        }
        metrics |= info.means(tested.info, tested.lost == 0, axis=None)  # alike on all devices
        if novelties is not None:
            mean = novelties.mean(where=jnp.isfinite(novelties))
            metrics |= {"novelty": mean, "reward_weight": state.shared.reward_weight}
        return state, metrics


def pick(plan: Plan, state: ESState, key: Array) -> Array | int:
    """A member of the meta-population, with probability proportional to its novelty."""
    if plan.config.variant == "es":
        return 0
    novelties = jnp.nan_to_num(_novelty(plan, state, state.shared.members.behavior))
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
    plan: Plan, state: ESState, policy: Policy, key: Array, episode_keys: Array
) -> tuple[Array, Array | None, Totals]:
    """All devices' returns and novelties, [pairs, 2], and their totals."""
    config, total = plan.config, plan.config.population // 2
    centre, unravel = ravel_pytree(policy.params)

    def score(index: Array) -> tuple[Any, Any]:
        numbers, z = perturbations(plan, key, index, len(centre))
        vectors = centre + config.sigma * jnp.concatenate([z, -z])
        members = jax.vmap(unravel)(vectors)
        outcome = play_members(plan, policy.agent, members, episode_keys, state.shared.reach)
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


def keep_best(plan: Plan, state: ESState, policy: Policy, returns: Array) -> ESState:
    """Compare the updated policy's `returns` with the record, and let NSRA's weight follow."""
    config, search, record = plan.config, state.shared, state.record
    score, error = tested_return(returns)
    if config.variant == "nsra":
        weight, waited = adapt_weight(
            search.reward_weight, search.waited, score > record.episode_return,
            config.weight_step, config.patience, config.min_weight,
        )  # fmt: skip
        search = search.replace(reward_weight=weight, waited=waited)
    # The highest of many noisy returns is mostly luck, so a record counts by its lower bound.
    lower_bound = score - 2 * error
    holder = jax.lax.cond(lower_bound >= record.lower_bound, lambda: policy, lambda: record.policy)
    after = Record(
        policy=holder,
        episode_return=jnp.maximum(score, record.episode_return),
        lower_bound=jnp.maximum(lower_bound, record.lower_bound),
        # Within the noise the later policy wins: it has had longer to grow robust.
        stands=score < record.lower_bound,
    )
    policy = jax.lax.cond(after.stands, lambda: holder, lambda: policy)
    return state.replace(policy=policy, record=after, shared=search)


def remember(
    plan: Plan, state: ESState, policy: Policy, chosen: Any, optimizer_state: Any, tested: Outcome
) -> ESState:
    """Put the updated policy back, and archive its behaviour."""
    config, search, moments = plan.config, state.shared, policy.observation_moments
    if moments is not None:
        # The perturbed policies share their starts, and so their glitches. Test episodes do not.
        search = search.replace(reach=observation_reach(moments, tested.peaks[None], tested.steps))
    behavior = search.members.behavior[0]
    if config.variant != "es":
        behavior = tested.behavior
        place = (config.meta_population + state.generation) % config.archive_size
        search = search.replace(archive=search.archive.at[place].set(behavior))
    updated = Members(policy.params, optimizer_state, behavior)
    members = jax.tree.map(lambda x, new: x.at[chosen].set(new), search.members, updated)
    search = search.replace(members=members, moments=moments)
    return state.replace(generation=state.generation + 1, shared=search)


def _with(policy: Policy, params: Any, moments: RunningMoments | None) -> Policy:
    return policy.replace(params=params, agent=policy.agent.replace(observation_moments=moments))


def _novelty(plan: Plan, state: ESState, behaviors: Array) -> Array:
    filled = plan.config.meta_population + state.generation
    return novelty(behaviors, state.shared.archive, filled, plan.config.neighbors)


def _merged(search: Search, seen: Array) -> RunningMoments | None:
    if search.moments is None or search.reach is None:
        return None
    seen = jnp.where(search.reach < 0, 0.0, seen)
    shift, square = seen[1:] / jnp.maximum(seen[0], 1)
    return search.moments.merge(shift, jnp.maximum(square - shift**2, 0), seen[0, 0])


def _optimizer(plan: Plan) -> optax.GradientTransformation:
    return make_optimizer(
        plan.config.optimizer, plan.config.learning_rate, plan.config.weight_decay
    )
