"""A config fitted to an environment and to devices, or refused."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from epo_jax.algorithms.common import BasePlan, canonicalize, check_fit, check_memory, weights_of
from epo_jax.algorithms.epo.config import Config
from epo_jax.settings import ConfigError

_USUAL_EPOCHS, _USUAL_BINS = 16, 256


class Plan(BasePlan):
    config: Config
    envs: int = struct.field(pytree_node=False)  # of one gene on one device
    minibatches: int = struct.field(pytree_node=False)

    @property
    def steps_per_generation(self) -> int:
        return self.devices * self.config.pool_size * self.envs * self.config.rollout_length


def make_plan(config: Config, devices: int, memory: int) -> Plan:
    """`memory` is in bytes, for each device."""
    envs = _envs_per_gene(config, devices)
    minibatches = _minibatches(config, envs)
    _check_pool(config)
    env = config.make_env()
    networks = {"actor": config.actor, "critic": config.critic}
    check_fit(config, env, networks)
    for addon in config.addons.values():
        addon.check(env, config.num_genes > 1 or config.sampled_latents)
    for role, network in networks.items():
        usual: Any = "film" if network.torso == "lime" and not config.sampled_latents else "add"
        networks[role] = dataclasses.replace(network, conditioning=network.conditioning or usual)
    # Without the sizes a longer run, or another spelling of them, compiles nothing.
    resolved = canonicalize(config, total_steps=1, num_envs=None, minibatches=None, **networks)
    plan = Plan(resolved, env, np.int32(0), devices, envs, minibatches)  # type: ignore[arg-type]
    _check_memory(plan, memory)
    _check_functions(plan)
    generations = max(1, config.total_steps // plan.steps_per_generation)
    if generations > (most := np.iinfo(np.int32).max):
        raise ConfigError(
            f"total_steps={config.total_steps} is more generations than can be counted. "
            f"At most {most * plan.steps_per_generation} would work."
        )
    return plan.replace(generations=np.int32(generations))


def user_calls(plan: Plan) -> dict[str, Callable[[], Any]]:
    """The user's functions by name, each bound to inputs of the shapes that it will get."""
    config, calls = plan.config, {}
    genes, episodes = config.pool_size, plan.envs * plan.devices * config.fitness_episodes
    if draw := config.gene_initializer:
        calls["gene_initializer"] = lambda: draw(jax.random.key(0), (genes, config.gene_size))
    if fitness := config.fitness:
        calls["fitness"] = lambda: fitness(_numbers(genes, episodes))
    if config.evolution and (trigger := config.evolution.trigger):
        island = genes // config.evolution.islands
        calls["evolution.trigger"] = lambda: jax.vmap(trigger)(
            _numbers(16, island) * jnp.logspace(-3, 3, 16)[:, None]
        )
    return calls


def largest_divisor(number: int, limit: int) -> int:
    limit = limit if limit > 0 and number % limit == 0 else min(limit, 2**20)  # stay quick
    return next(size for size in range(max(1, min(limit, number)), 0, -1) if number % size == 0)


def is_recurrent(config: Config) -> bool:
    return bool(config.actor.memory or config.critic.memory)


def _envs_per_gene(config: Config, devices: int) -> int:
    unit = config.pool_size * devices
    envs = math.ceil((config.num_envs or 64) / unit)
    if config.num_envs not in (None, envs * unit):
        raise ConfigError(
            f"num_envs={config.num_envs} must be a multiple of {unit}: num_genes="
            f"{config.pool_size} on each of {devices} device(s). num_envs={envs * unit} would work."
        )
    return envs


def _minibatches(config: Config, envs: int) -> int:
    count, things = (
        (envs, "sequences") if is_recurrent(config) else (envs * config.rollout_length, "steps")
    )
    minibatches = largest_divisor(count, config.minibatches or 8)
    if config.minibatches not in (None, minibatches):
        raise ConfigError(
            f"minibatches={config.minibatches} must divide the {count} {things} of one gene on one "
            f"device in a generation. minibatches={minibatches} would work."
        )
    return minibatches


def _check_pool(config: Config) -> None:
    genes, evolution = config.pool_size, config.evolution
    islands = evolution.islands if evolution else 1
    if genes == 1:
        names = ["master", "gene_learning", "gene_initializer", "unit_genes", "fitness"]
        for name in filter(lambda name: getattr(config, name), names):
            raise ConfigError(
                f"{name} needs a pool of genes, and this run has none. num_genes=8 with "
                "sampled_latents=False would work."
            )
    if islands > 1 and (genes % islands or genes < 2 * islands):
        raise ConfigError(
            f"evolution.islands={islands} must divide the {genes} gene(s) into islands of at "
            f"least 2. islands={largest_divisor(genes, min(islands, genes // 2))} would work."
        )
    if config.master and config.master.followers >= genes:
        raise ConfigError(
            f"master.followers={config.master.followers} must be fewer than num_genes={genes}. "
            f"followers={genes - 1} would work."
        )


def _numbers(rows: int, columns: int) -> jax.Array:
    return 1 + 2 * jnp.sin(jnp.arange(rows * columns, dtype=jnp.float32)).reshape(rows, columns)


def _check_functions(plan: Plan) -> None:
    config = plan.config
    genes, evolution = config.pool_size, config.evolution
    shape, episodes = (genes, config.gene_size), plan.envs * plan.devices * config.fitness_episodes
    if draw := config.gene_initializer:
        _check_shape("gene_initializer", lambda: draw(jax.random.key(0), shape), shape)
    if fitness := config.fitness:
        _check_shape("fitness", lambda: fitness(jnp.zeros((genes, episodes))), (genes,))
    if evolution and (trigger := evolution.trigger):
        _check_shape(
            "evolution.trigger", lambda: trigger(jnp.zeros(genes // evolution.islands)), ()
        )


def _check_shape(name: str, call: Callable[[], Any], shape: tuple[int, ...]) -> None:
    found = jax.eval_shape(call)
    if getattr(found, "shape", None) != shape:
        raise ConfigError(f"{name} must return an array of shape {shape}, but returns {found}.")


def _check_memory(plan: Plan, memory: int) -> None:
    config = plan.config
    needs = _bytes_by_setting(plan)
    fixed, per_env = sum(needs.values()), _bytes_for_each_env(plan)
    if fixed + per_env * plan.envs <= memory:
        return
    unit = config.pool_size * plan.devices
    # Fewer environments must still divide into the minibatches.
    stride = plan.minibatches // math.gcd(
        plan.minibatches, 1 if is_recurrent(config) else config.rollout_length
    )
    fitting = int((memory - fixed) / per_env) // stride * stride
    if fitting > 0:
        remedy = f"num_envs={fitting * unit} or fewer would work."
    else:
        if max(needs.values()) > per_env:
            check_memory(needs | {"rollout_length": per_env}, memory)
        remedy = "A shorter rollout or fewer genes, such as rollout_length=64, num_genes=8, would."
    raise ConfigError(
        f"num_envs={plan.envs * unit} with rollout_length={config.rollout_length} needs about "
        f"{(fixed + per_env * plan.envs) / 2**30:,.1f} GiB on each device, which has "
        f"{memory / 2**30:,.1f}. {remedy}"
    )


def _bytes_by_setting(plan: Plan) -> dict[str, float]:
    """An estimate for one device, apart from what a rollout needs with usual settings."""
    config, features = plan.config, plan.env.observations.size
    bins = config.value_bins if config.value_loss == "hl_gauss" else 1
    slots = plan.envs * config.pool_size
    steps = slots * config.rollout_length
    each = 4 * 9  # float32, with its gradient, two moments, and the copies that a run keeps
    film = "film" in (config.actor.conditioning, config.critic.conditioning)
    gene_rows = steps if config.sampled_latents else config.pool_size
    needs = {
        "actor": each * weights_of(config.actor, features, plan.env.actions.size),
        "critic": each * weights_of(config.critic, features, 1),
        "value_bins": each * bins * config.critic.width
        + 12 * max(bins - _USUAL_BINS, 0) * steps / plan.minibatches,
        "gene_size": each
        * config.gene_size
        * (2 * config.actor.width + 4 * config.gene_size * film)
        + 12 * config.gene_size * gene_rows,
        "num_genes": 4 * config.pool_size**2,  # tournaments
        # Only what the extra ones add, or these would hide that there are too many environments.
        "fitness_episodes": 8 * (config.fitness_episodes - 1) * steps,
        "epochs": 16 * max(config.epochs - _USUAL_EPOCHS, 0) * steps,
    }
    for name, addon in config.addons.items():
        weights, per_step = addon.footprint(features, config.actor.width)
        needs[name] = each * weights + 4 * per_step * steps
    return needs


def _bytes_for_each_env(plan: Plan) -> float:
    """An estimate for one more environment of each gene on a device."""
    config, env = plan.config, plan.env
    features = env.observations.size
    activations = 2 * features + 3 * min(config.value_bins, _USUAL_BINS)
    for network in (config.actor, config.critic):
        activations += network.width * network.depth * (10 if network.torso == "lime" else 3)
        activations += 12 * network.width * bool(network.memory)
        activations += 6 * features * bool(network.encoder)
    state = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state))
    stored = jax.eval_shape(env.observations.features, state[1]).dtype.itemsize / 4
    step_size = 3 * features * stored + 2 * env.actions.size + 12 + activations / plan.minibatches
    step_size += 4 * min(config.epochs, _USUAL_EPOCHS)
    columns = config.pool_size + (config.master.followers if config.master else 0)
    return 4 * columns * (3 * state_size + config.rollout_length * step_size)
