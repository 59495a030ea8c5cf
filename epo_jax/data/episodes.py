"""Playing whole episodes side by side, for evaluation and for evolution strategies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy, decide
from epo_jax.agents.trajectory import cause_of_loss
from epo_jax.envs import Task
from epo_jax.ops.linalg import finite_rows
from epo_jax.ops.trees import where

Act = Callable[[Array, Any, Array], tuple[Array, Any]]
"""From a batch's features, memory and last rewards, to the actor's actions and the next memory."""

USUAL_CAP, HIGHEST_CAP = 5_000, 100_000


class Progress(NamedTuple):
    """Episodes after some steps. Each stands still once it has ended."""

    returns: Array
    length: Array
    observation: Array  # the latest, flattened
    playing: Array  # after the last step: whether the cap cut it short
    lost: Array  # as `cause_of_loss` gives it
    info: dict[str, Array]  # of the latest step


class Step(NamedTuple):
    """One step of all episodes, as a watcher sees it."""

    time: Array
    live: Array  # which episodes took it
    observation: Array  # before it, flattened
    action: Array  # as the actor gives it
    reward: Array
    env_state: Any  # before it


class Watcher(NamedTuple):
    """A fold over the steps: `start` gets an example of one, and `see` gets each."""

    start: Callable[[Step], Any] = lambda step: None
    see: Callable[[Any, Step], Any] = lambda seen, step: None


class Games(NamedTuple):
    """All that episodes under way carry. Each array starts with an axis of episodes."""

    progress: Progress
    env_state: Any
    memory: Any
    reward: Array
    seen: Any  # the watcher's


def default_cap(env: Task) -> Array:
    """The most steps to play of an episode: the time limit, kept within the two caps."""
    limit = USUAL_CAP if env.time_limit is None else env.time_limit
    return jnp.clip(jnp.asarray(limit, jnp.float32), USUAL_CAP, HIGHEST_CAP).astype(jnp.int32)


def play(
    env: Task, act: Act, keys: Array, cap: Array | int, watcher: Watcher | None = None
) -> tuple[Progress, Any]:
    """One episode for each key, of `cap` steps at most. Also returns what the watcher saw."""
    watcher = watcher or Watcher()
    games = advance(env, act, keys, watcher, begin(env, act, keys, watcher), 0, cap)
    return games.progress, games.seen


def play_greedily(
    policy: Policy, key: Array, episodes: int, gene: Any, cap: Any, watcher: Watcher | None = None
) -> tuple[Progress, Any]:
    def act(features: Array, memory: Any, rewards: Array) -> tuple[Array, Any]:
        return decide(policy, features, memory, None, gene, rewards)

    return play(policy.env, act, jax.random.split(key, episodes), cap, watcher)


def begin(env: Task, act: Act, keys: Array, watcher: Watcher) -> Games:
    states, features = jax.vmap(env.reset)(keys)
    zeros, time = jnp.zeros(len(keys), jnp.float32), jnp.zeros((), jnp.int32)
    sound = finite_rows(features)
    actions, memory = jax.tree.map(jnp.zeros_like, jax.eval_shape(act, features, None, zeros))
    # Some environments start with whole numbers, and go on with fractions.
    later, outcome = jax.eval_shape(jax.vmap(env.step), keys, states, actions)
    states = jax.tree.map(lambda x, like: x.astype(like.dtype), states, later)
    length, lost = zeros.astype(jnp.int32), (~sound).astype(jnp.int32)
    progress = Progress(zeros, length, features, sound, lost, dict.fromkeys(outcome.info, zeros))
    seen = watcher.start(Step(time, progress.playing, features, actions, zeros, states))
    return Games(progress, states, memory, zeros, seen)


def advance(
    env: Task,
    act: Act,
    keys: Array,
    watcher: Watcher,
    games: Games,
    start: Array | int,
    stop: Array | int,
) -> Games:
    """Play from step `start` up to `stop`, or until all episodes have ended."""

    def step(carry: tuple[Array, Games]) -> tuple[Array, Games]:
        time, (progress, states, memory, rewards, seen) = carry
        live, features = progress.playing, progress.observation
        actions, memory = act(features, memory, rewards)
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, time)
        after, outcome = jax.vmap(env.step)(step_keys, states, actions)
        seen = watcher.see(seen, Step(time, live, features, actions, outcome.reward, states))
        returns = progress.returns + outcome.reward
        lost = cause_of_loss(finite_rows(outcome.observation), returns)
        moved = Progress(
            jnp.where(lost > 0, progress.returns, returns),
            progress.length + 1,
            outcome.observation.astype(features.dtype),
            ~(outcome.terminated | outcome.truncated) & (lost == 0),
            lost.astype(jnp.int32),
            outcome.info,
        )
        return time + 1, Games(where(live, moved, progress), after, memory, outcome.reward, seen)

    def going(carry: tuple[Array, Games]) -> Array:
        return (carry[0] < stop) & carry[1].progress.playing.any()

    return jax.lax.while_loop(going, step, (jnp.int32(start), games))[1]


def recorder(limit: int, pick: Callable[[Step], Any]) -> Watcher:
    """Keeps what `pick` takes of the first `limit` steps: [episodes, time, ...], 0 after an end."""

    def start(step: Step) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((len(x), limit, *x.shape[1:]), x.dtype), pick(step))

    def see(rows: Any, step: Step) -> Any:
        row = where(step.live, pick(step), jax.tree.map(jnp.zeros_like, pick(step)))
        return jax.tree.map(
            lambda kept, x: kept.at[:, step.time].set(x.astype(kept.dtype), mode="drop"), rows, row
        )

    return Watcher(start, see)
