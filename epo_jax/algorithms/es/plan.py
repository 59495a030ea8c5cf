"""An ES config fitted to an environment and to devices, or refused."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.algorithms.common import BasePlan, canonicalize, check_fit, check_memory, weights_of
from epo_jax.algorithms.es.config import Episode, ESConfig
from epo_jax.algorithms.es.scoring import play_members
from epo_jax.algorithms.starting import blank_policy, with_weights
from epo_jax.data.episodes import HIGHEST_CAP, USUAL_CAP, default_cap
from epo_jax.envs import Environment
from epo_jax.settings import ConfigError, is_tracer

_SLICE_BYTES = 2**28
_CPU_LANES = 32


class Plan(BasePlan):
    config: ESConfig
    cap: Array  # on an episode's steps
    time_limit: int | None = struct.field(pytree_node=False)  # if episodes are recorded
    slices: int = struct.field(pytree_node=False, default=1)  # on each device
    pairs: int = struct.field(pytree_node=False, default=1)  # in each slice
    lanes: int | None = struct.field(pytree_node=False, default=None)  # members that step together


def make_plan(config: ESConfig, devices: int, memory: int) -> Plan:
    """`memory` is in bytes, for each device."""
    env = config.make_env()
    check_fit(config, env, {"actor": config.actor})
    cap = default_cap(env) if config.max_episode_steps is None else config.max_episode_steps
    limit = _recorded_steps(config, env) if config.behavior else None
    check_memory(_bytes_by_setting(config, env, limit or 0), memory)
    generations = np.int32(min(config.generations, np.iinfo(np.int32).max))
    resolved = canonicalize(config, generations=1, max_episode_steps=None)
    plan = Plan(resolved, env, generations, 1, jnp.int32(cap), limit)  # type: ignore[arg-type]

    def trial() -> tuple:
        key, observations = jax.random.key(0), jnp.zeros((1, 1, env.observations.size))
        policy = with_weights(plan, blank_policy(config, env), key, observations, None)
        if not config.behavior:
            return policy.params, observations[0]
        members = jax.tree.map(lambda x: x[None], policy.params)
        return policy.params, play_members(plan, policy, members, key[None]).behavior

    params, behavior = jax.eval_shape(trial)
    if behavior.ndim != 2 or not behavior.size:
        raise ConfigError(
            f"behavior must return a vector, but returns the shape {behavior.shape[1:]}. "
            "episode.final_observation[:2] would work."
        )
    each = 4 * (3 * sum(x.size for x in jax.tree.leaves(params)) + config.archive_size)
    each += config.episodes * _episode_bytes(config, env, limit or 0)
    most = max(int(min(_SLICE_BYTES, memory / 4) / each), 2)
    most = config.slice_size or most
    share = math.ceil(config.population / 2 / devices)
    slices = math.ceil(share / (most // 2))
    pairs = math.ceil(share / slices)
    if 2 * pairs * each > memory:
        raise ConfigError(
            f"{2 * pairs} policies at once need about {2 * pairs * each / 2**30:,.1f} GiB on each "
            f"device, which has {memory / 2**30:,.1f}. A smaller slice_size or actor would work."
        )
    # An accelerator steps a whole slice as quickly as a part, and a host's state cannot be copied.
    lanes = _CPU_LANES if jax.default_backend() == "cpu" and not env.on_host else None
    return plan.replace(devices=devices, slices=slices, pairs=pairs, lanes=lanes)


def user_calls(plan: Plan) -> dict[str, Callable[[], Any]]:
    """The user's `behavior`, bound to a made-up episode."""
    behavior, env, steps = plan.config.behavior, plan.env, plan.time_limit
    if behavior is None or steps is None:
        return {}

    def call() -> Array:
        numbers = jnp.sin(jnp.arange(steps * env.observations.size, dtype=jnp.float32))
        observations = numbers.reshape(steps, -1)
        actions = jax.vmap(env.actions.sample)(jax.random.split(jax.random.key(0), steps))
        length = jnp.int32(steps // 2 + 1)
        rows = observations, env.actions.to_env(actions), jnp.cos(observations[:, 0])
        return behavior(Episode(*rows, length, observations[-1]))

    return {"behavior": call}


def _episode_bytes(config: ESConfig, env: Environment, recorded_steps: int) -> int:
    return 4 * (env.observations.size * (8 + recorded_steps) + 2 * config.actor.width + 16)


def _bytes_by_setting(config: ESConfig, env: Environment, recorded_steps: int) -> dict[str, float]:
    """An estimate of what no slicing can shrink."""
    actor = 4 * 6 * weights_of(config.actor, env.observations.size, env.actions.size)
    episode, novel = _episode_bytes(config, env, recorded_steps), config.variant != "es"
    return {
        "actor": actor,
        "population": 64 * config.population,
        "episodes": 2 * episode * config.episodes,
        "test_episodes": episode * config.test_episodes,
        "meta_population": novel * (config.meta_population - 1) * (actor + episode),
        "archive_size": novel * 16 * config.archive_size * env.observations.size,
    }


def _recorded_steps(config: ESConfig, env: Environment) -> int:
    """The rows of an `Episode`."""
    if env.time_limit is None or is_tracer(env.time_limit):
        return config.max_episode_steps or USUAL_CAP
    return min(int(env.time_limit), config.max_episode_steps or HIGHEST_CAP)
