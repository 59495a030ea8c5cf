"""An ES config fitted to an environment and to devices, or refused."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from epo_jax.algorithms.common import BasePlan, bare, check_fit
from epo_jax.algorithms.es.config import ESConfig
from epo_jax.algorithms.es.scoring import play_members
from epo_jax.algorithms.starting import blank_policy, with_weights
from epo_jax.settings import ConfigError

_SLICE_BYTES = 2**28
_CPU_LANES = 32


class Plan(BasePlan):
    config: ESConfig
    time_limit: int | None = struct.field(pytree_node=False)  # if episodes are recorded
    slices: int = struct.field(pytree_node=False, default=1)  # on each device
    pairs: int = struct.field(pytree_node=False, default=1)  # in each slice
    lanes: int | None = struct.field(pytree_node=False, default=None)  # members that step together


def make_plan(config: ESConfig, devices: int, memory: int) -> Plan:
    """`memory` is in bytes, for each device."""
    env = config.make_env()
    check_fit(config, env, {"actor": config.actor})
    if config.behavior and env.time_limit is None:
        raise ConfigError(
            "behavior needs an environment whose time limit is known, such as with "
            "env_params={'max_steps_in_episode': 500}. Or use behavior=None."
        )
    limit = env.time_limit if config.behavior else None
    generations = np.int32(min(config.generations, np.iinfo(np.int32).max))
    plan = Plan(bare(config, generations=1), env, generations, 1, limit)  # type: ignore[arg-type]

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
    each += 4 * config.episodes * env.observations.size * (4 + (limit or 0))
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
