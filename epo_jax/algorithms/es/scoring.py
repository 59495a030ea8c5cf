"""Playing many sets of weights at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.algorithms.es.config import Episode
from epo_jax.episodes import Step, Watcher, play, recorder
from epo_jax.policy import Policy


class Outcome(NamedTuple):
    """Each array starts with an axis of members."""

    returns: Array  # the mean over a member's episodes
    behavior: Array  # likewise
    steps: Array  # of live episodes
    seen: Array  # [members, 3, features]: of its finite observations, Σ1, Σd and Σd², d = x − mean


def play_members(plan: Any, policy: Policy, members: Any, keys: Array) -> Outcome:
    """Play greedily, once from each key, with each of the stacked parameters in `members`."""
    count, episodes = len(jax.tree.leaves(members)[0]), len(keys)

    def by_member(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(count, episodes, *x.shape[1:]), tree)

    def act_as(params: Any, observations: Any, memory: Any, rewards: Array) -> tuple[Any, Any]:
        return policy.replace(params=params).act(observations, memory, reward=rewards)

    def act(*inputs: Any) -> Any:
        outputs = jax.vmap(act_as)(members, *by_member(inputs))
        return jax.tree.map(lambda x: x.reshape(count * episodes, *x.shape[2:]), outputs)

    tally, record = _tally(policy), Watcher()
    if plan.config.behavior:
        record = recorder(plan.time_limit, lambda s: (s.observation, s.action, s.reward))
    watcher = Watcher(
        lambda step: (tally.start(step), record.start(step)),
        lambda seen, step: (tally.see(seen[0], step), record.see(seen[1], step)),
    )
    played, (sums, rows) = play(policy.env, act, jnp.tile(keys, count), watcher)

    behavior = played.observation
    if plan.config.behavior:
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), rows)
        episode = Episode(*rows, played.length, played.observation)  # type: ignore[call-arg]
        behavior = jax.vmap(lambda e: jnp.asarray(plan.config.behavior(e)))(episode)
    returns, behavior, steps, seen = by_member(
        (played.returns, behavior.astype(jnp.float32), played.length, jnp.stack(sums, axis=1))
    )
    return Outcome(returns.mean(axis=1), behavior.mean(axis=1), steps.sum(axis=1), seen.sum(axis=1))


def _tally(policy: Policy) -> Watcher:
    moments = policy.observation_moments

    def see(sums: tuple[Array, ...], step: Step) -> tuple[Array, ...]:
        if moments is None:
            return sums
        offsets = step.observation - moments.mean
        counted = (step.live & jnp.isfinite(offsets).all(axis=-1))[:, None]
        offsets = jnp.where(counted, offsets, 0.0)
        return sums[0] + counted, sums[1] + offsets, sums[2] + jnp.square(offsets)

    return Watcher(lambda step: (jnp.zeros(step.observation.shape, jnp.float32),) * 3, see)
