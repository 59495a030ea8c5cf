"""A config fitted to an environment and to devices, or refused."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.algorithms.epo.config import Config
from epo_jax.envs import Environment
from epo_jax.envs.spaces import Continuous
from epo_jax.settings import ConfigError, is_tracer

DEVICE_AXIS = "devices"


class Plan(struct.PyTreeNode):
    """What a generation needs besides its state. Runs with equal static parts share a program."""

    config: Config
    env: Environment
    generations: Array
    devices: int = struct.field(pytree_node=False)
    envs: int = struct.field(pytree_node=False)  # of one gene on one device
    minibatches: int = struct.field(pytree_node=False)

    @property
    def axis(self) -> str | None:
        return DEVICE_AXIS if self.devices > 1 else None

    @property
    def steps_per_generation(self) -> int:
        return self.devices * self.config.num_genes * self.envs * self.config.rollout_length


def make_plan(config: Config, devices: int, memory: int) -> Plan:
    """`memory` is in bytes, for each device."""
    envs = _envs_per_gene(config, devices)
    minibatches = _minibatches(config, envs)
    env = config.make_env()
    _check_head(config, env)
    # Without these fields a longer run, or another spelling of its sizes, compiles nothing.
    bare = dataclasses.replace(
        config, env=None, env_kwargs=None, env_params=None,
        total_steps=1, num_envs=None, minibatches=None,
    )  # fmt: skip
    bare = jax.tree_util.tree_map_with_path(_scalar, bare)
    plan = Plan(bare, env, np.int32(0), devices, envs, minibatches)
    _check_memory(plan, memory)
    generations = max(1, config.total_steps // plan.steps_per_generation)
    if generations > (most := np.iinfo(np.int32).max):
        raise ConfigError(
            f"total_steps={config.total_steps} is more generations than can be counted. "
            f"At most {most * plan.steps_per_generation} would work."
        )
    return plan.replace(generations=np.int32(generations))


def largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(max(1, min(limit, number)), 0, -1) if number % size == 0)


def _scalar(path: tuple, value: Array) -> Array | np.float32:
    if np.ndim(value):
        name = jax.tree_util.keystr(path).lstrip(".")
        raise ConfigError(
            f"{name} has shape {value.shape}, but must be one number. For a sweep, call train "
            "under jax.vmap."
        )
    return jnp.asarray(value, jnp.float32) if is_tracer(value) else np.float32(value)


def _envs_per_gene(config: Config, devices: int) -> int:
    unit = config.num_genes * devices
    envs = math.ceil((config.num_envs or 64) / unit)
    if config.num_envs not in (None, envs * unit):
        raise ConfigError(
            f"num_envs={config.num_envs} must be a multiple of {unit}: num_genes="
            f"{config.num_genes} on each of {devices} device(s). num_envs={envs * unit} would work."
        )
    return envs


def _minibatches(config: Config, envs: int) -> int:
    steps = envs * config.rollout_length
    minibatches = largest_divisor(steps, config.minibatches or 8)
    if config.minibatches not in (None, minibatches):
        raise ConfigError(
            f"minibatches={config.minibatches} must divide the {steps} steps that one gene takes "
            f"on one device in a generation. minibatches={minibatches} would work."
        )
    return minibatches


def _check_head(config: Config, env: Environment) -> None:
    if config.continuous_head != "beta" or not isinstance(env.actions, Continuous):
        return
    with jax.ensure_compile_time_eval():
        if not is_tracer(env.actions) and not env.actions.bounded.all():
            raise ConfigError(
                "continuous_head='beta' needs bounded actions, and the environment's are not. "
                "continuous_head='gaussian' would work."
            )


def _check_memory(plan: Plan, memory: int) -> None:
    config = plan.config
    fixed, per_env = _bytes_needed(plan)
    if fixed + per_env * plan.envs <= memory:
        return
    unit = config.num_genes * plan.devices
    # Fewer environments must still divide into the minibatches.
    stride = plan.minibatches // math.gcd(plan.minibatches, config.rollout_length)
    fitting = int((memory - fixed) / per_env) // stride * stride
    if fitting > 0:
        remedy = f"num_envs={fitting * unit} or fewer would work."
    elif fixed > memory / 2:
        remedy = "Smaller networks, such as Network(width=256, depth=2), would work."
    else:
        remedy = "A shorter rollout or fewer genes, such as rollout_length=64, num_genes=8, would."
    raise ConfigError(
        f"num_envs={plan.envs * unit} with rollout_length={config.rollout_length} needs about "
        f"{(fixed + per_env * plan.envs) / 2**30:,.1f} GiB on each device, which has "
        f"{memory / 2**30:,.1f}. {remedy}"
    )


def _bytes_needed(plan: Plan) -> tuple[float, float]:
    """An estimate for one device: for the weights, and for one more environment of each gene."""
    config, env = plan.config, plan.env
    features = env.observations.size
    bins = config.value_bins if config.value_loss == "hl_gauss" else 1
    weights, activations = 0, 2 * features + 3 * bins
    for network in (config.actor, config.critic):
        residual = network.torso == "lime"
        weights += network.width * (features + network.width * network.depth * (1 + 7 * residual))
        activations += network.width * network.depth * (10 if residual else 3)
    state = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state))
    step_size = 3 * features + 2 * env.actions.size + 12 + activations / plan.minibatches
    per_env = config.num_genes * (3 * state_size + config.rollout_length * step_size)
    return 4 * 6 * weights, 4 * per_env  # float32; weights, gradients, moments and their copies
