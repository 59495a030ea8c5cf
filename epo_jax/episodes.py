"""Playing whole episodes side by side, for evaluation and for evolution strategies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.envs import Environment
from epo_jax.rollout import where

Act = Callable[[Any, Any, Array], tuple[Any, Any]]
"""From a batch's observations, memory and last rewards, to its actions and next memory."""


class Progress(NamedTuple):
    """Episodes after some steps. Each stands still once it has ended."""

    returns: Array
    length: Array
    observation: Array  # the latest, flattened
    playing: Array


class Step(NamedTuple):
    """One step of all episodes, as a watcher sees it."""

    time: Array
    live: Array  # which episodes took it
    observation: Array  # before it, flattened
    action: Any
    reward: Array
    env_state: Any  # before it


class Watcher(NamedTuple):
    """A fold over the steps: `start` gets an example of one, and `see` gets each."""

    start: Callable[[Step], Any] = lambda step: None
    see: Callable[[Any, Step], Any] = lambda seen, step: None


def play(
    env: Environment, act: Act, keys: Array, watcher: Watcher | None = None
) -> tuple[Progress, Any]:
    """One episode for each key, until all have ended. Also returns what the watcher saw."""
    watcher = watcher or Watcher()
    features = env.observations.features

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        time, progress, states, observations, memory, rewards, seen = carry
        actions, memory = act(observations, memory, rewards)
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, time)
        after, outcome = jax.vmap(env.step)(step_keys, states, actions)
        live = progress.playing
        seen = watcher.see(
            seen, Step(time, live, progress.observation, actions, outcome.reward, states)
        )
        moved = Progress(
            progress.returns + outcome.reward,
            progress.length + 1,
            features(outcome.observation).astype(progress.observation.dtype),
            ~(outcome.terminated | outcome.truncated),
        )
        observations = jax.tree.map(
            lambda x, like: x.astype(like.dtype), outcome.observation, observations
        )
        return (
            time + 1,
            where(live, moved, progress),
            after,
            observations,
            memory,
            outcome.reward,
            seen,
        )

    states, observations = jax.vmap(env.reset)(keys)
    zeros, time = jnp.zeros(len(keys), jnp.float32), jnp.zeros((), jnp.int32)
    progress = Progress(zeros, zeros.astype(jnp.int32), features(observations), zeros == 0)
    # Some environments start with whole numbers, and go on with fractions.
    observations = jax.tree.map(
        lambda x: x if x.dtype == jnp.uint8 else x.astype(jnp.float32), observations
    )
    actions, memory = jax.tree.map(jnp.zeros_like, jax.eval_shape(act, observations, None, zeros))
    seen = watcher.start(Step(time, progress.playing, progress.observation, actions, zeros, states))
    start = time, progress, states, observations, memory, zeros, seen
    final = jax.lax.while_loop(lambda carry: carry[1].playing.any(), step, start)
    return final[1], final[-1]


def recorder(limit: int, pick: Callable[[Step], Any]) -> Watcher:
    """Keeps what `pick` takes of the first `limit` steps: [time, episodes, ...], 0 after an end."""

    def start(step: Step) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((limit, *x.shape), x.dtype), pick(step))

    def see(rows: Any, step: Step) -> Any:
        row = where(step.live, pick(step), jax.tree.map(jnp.zeros_like, pick(step)))
        return jax.tree.map(
            lambda kept, x: kept.at[step.time].set(x.astype(kept.dtype), mode="drop"), rows, row
        )

    return Watcher(start, see)
