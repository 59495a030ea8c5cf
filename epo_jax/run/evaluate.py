"""Scoring a trained policy."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from epo_jax.agents.policy import Policy, check_gene
from epo_jax.algorithms.common import check_memory, check_spaces
from epo_jax.data.episodes import Progress, default_cap, play_greedily
from epo_jax.envs import EnvSettings, Task
from epo_jax.envs.params import changed
from epo_jax.ops.randomness import checked_key
from epo_jax.ops.statistics import all_finite
from epo_jax.run.devices import memory_each
from epo_jax.run.interrupts import interruptibly
from epo_jax.settings import ConfigError, is_tracer


def evaluate(
    policy: Policy,
    key: Array,
    episodes: int = 128,
    gene: Any = None,
    max_episode_steps: int | None = None,
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_params: Any = None,
) -> Array:
    """The undiscounted returns of whole, greedy episodes, by default of the fittest gene.

    An episode is cut short, with a warning, at a NaN or after `max_episode_steps`. That is by
    default the environment's time limit, kept from 5,000 to 100,000.

    `env`, `env_kwargs` and `env_params` name another environment with the same spaces, as in a
    config. `env_params` alone changes those of the policy's own.

        evaluate(result.policy, jax.random.key(1)).mean()
    """
    check_count("episodes", episodes)
    if max_episode_steps is not None:
        check_count("max_episode_steps", max_episode_steps)
    gene, key = check_gene(policy, gene), checked_key(key)
    env = other_task(policy.env, env, env_kwargs, env_params)
    widest = max((x.shape[-1] for x in jax.tree.leaves(policy.params) if x.ndim), default=0)
    each = 16 * (env.observations.size + widest)
    check_memory({f"episodes={episodes}": each * episodes}, memory_each(jax.local_devices()[:1]))

    def work() -> tuple[Progress, Array]:
        return _played(policy.replace(env=env), key, int(episodes), gene, max_episode_steps)

    # Under jit even a new constant is traced.
    if is_tracer([policy, key, gene, jnp.zeros(())]) or env.snapshot.traced:
        return work()[0].returns
    with env.session():
        played, cap = interruptibly(work)
    if cut := np.count_nonzero(played.playing):
        warnings.warn(
            f"{cut} of {episodes} episodes were cut short after {cap} steps. max_episode_steps "
            "sets that cap.",
            stacklevel=2,
        )
    if lost := np.count_nonzero(played.lost):
        warnings.warn(
            f"{lost} of {episodes} episodes were cut short by a NaN or an infinity.", stacklevel=2
        )
    return played.returns


def other_task(own: Task, env: Any, kwargs: Mapping[str, Any] | None, params: Any) -> Task:
    """One with the same spaces, from a config's three settings."""
    if env is None:
        if kwargs or (params is not None and own.params is None):
            raise ConfigError("env_kwargs and env_params have no environment to change. Give env.")
        if params is not None and hasattr(own.environment, "draw"):
            raise ConfigError("Randomize would draw over env_params. Give env too, without it.")
        return own.current().replace(params=changed(own.params, params))
    one_hot_all, roles = own.reading
    task = EnvSettings(
        env=env,
        env_kwargs=kwargs,
        env_params=params,
        one_hot_all=one_hot_all,
        observation_roles=roles,
    ).make_env()
    check_spaces("The policy", own, task)
    return task


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) < 2**31:
        raise ValueError(f"{name}={value!r} must be a whole number of at least 1, under 2**31.")


@jax.jit(static_argnums=2)
def _played(
    policy: Policy, key: Array, episodes: int, gene: Any, cap: Array | None
) -> tuple[Progress, Array]:
    cap = default_cap(policy.env) if cap is None else cap
    played = play_greedily(policy, key, episodes, gene, cap)[0]
    # Logits that are NaN still pick an action, whose return would pass for a result.
    sound = all_finite(policy.params) & ~((played.lost > 0) & (played.length <= 1)).all()
    return played._replace(returns=jnp.where(sound, played.returns, jnp.nan)), cap
