"""Greedy episodes during training, inside the compiled program."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.record import challenge
from epo_jax.algorithms.trainer import AnyState, Metrics, Trainer
from epo_jax.data.episodes import default_cap, play_greedily
from epo_jax.ops.collectives import device_index
from epo_jax.ops.randomness import generation_key
from epo_jax.ops.statistics import RunningMoments
from epo_jax.settings import Count, Length, Settings

_STREAM = 2**31 - 1  # training folds small numbers into a generation's key


class Evaluated(Settings):
    evaluate_every: Length | None = None
    """Steps between the evaluations that give `eval_return`, rounded to whole generations."""
    evaluate_episodes: Count = 32
    """Greedy episodes in each of them, rounded up to divide among the devices."""


def judged(
    trainer: Trainer, before: AnyState, after: AnyState, returns: RunningMoments, alike: Array | int
) -> tuple[AnyState, Metrics]:
    """The state `after` a generation, with its record up to date, and any `eval_return`.

    The record follows the evaluations if there are any, and else the `returns` of the rollout,
    each of whose starts was played `alike` times.
    """
    policy, metrics = before.policy, {}
    if trainer.config.evaluate_every is not None:
        policy, alike = after.policy, 1
        returns = _evaluated(trainer, policy, before)
        metrics["eval_return"] = jnp.where(returns.count > 0, returns.mean, jnp.nan)
    record, block = challenge(before.record, before.shared.block, policy, returns, alike)
    return after.replace(record=record, shared=after.shared.replace(block=block)), metrics


def _evaluated(trainer: Trainer, policy: Policy, before: AnyState) -> RunningMoments:
    config, key = trainer.config, generation_key(before.key, before.generation)
    episodes = math.ceil(config.evaluate_episodes / trainer.devices)
    period = min(max(round(config.evaluate_every / trainer.steps_per_generation), 1), _STREAM)
    key = jax.random.fold_in(jax.random.fold_in(key, _STREAM), device_index(trainer.axis))

    def play() -> tuple[Array, Array]:
        played, _ = play_greedily(policy, key, episodes, None, default_cap(policy.env))
        return played.returns, played.lost == 0

    def skip() -> tuple[Array, Array]:
        return jnp.zeros(episodes, jnp.float32), jnp.zeros(episodes, bool)

    returns, counted = jax.lax.cond((before.generation + 1) % period == 0, play, skip)
    return RunningMoments.of(returns, counted, None, trainer.axis)
