"""The sizes of a run of EPO, and the memory that they need."""

import math

import jax

from epo_jax.algorithms import common
from epo_jax.algorithms.common import BYTES_A_WEIGHT, check_memory, weights_of
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.population import novelty
from epo_jax.settings import ConfigError

_USUAL_EPOCHS, _USUAL_BINS = 16, 256


def envs_per_gene(config: Config, devices: int) -> int:
    why = f"num_genes={config.pool_size} on each of {devices} device(s)"
    return common.envs_each(config.num_envs, 64, config.pool_size * devices, why)


def minibatch_count(config: Config, envs: int) -> int:
    usual = 4 if config.muon else 8  # a step of Muon's costs more, and goes further
    count = envs if config.needs_sequences else envs * config.rollout_length
    things = "sequences" if config.needs_sequences else "steps"
    return common.minibatch_count(config.minibatches, usual, count, f"{things} of one gene")


def check_memory_of(plan: Plan, memory: float, modules: dict[str, int]) -> None:
    """`modules` has the number of weights in each of the user's."""
    config = plan.config
    needs = _bytes_by_setting(plan) | {name: BYTES_A_WEIGHT * n for name, n in modules.items()}
    fixed, per_env = sum(needs.values()), _bytes_for_each_env(plan)
    if fixed + per_env * plan.envs <= memory:
        return
    unit = config.pool_size * plan.devices
    # Fewer environments must still divide into the minibatches.
    stride = plan.minibatch_count // math.gcd(
        plan.minibatch_count, 1 if config.needs_sequences else config.rollout_length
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
    steps = plan.envs * config.pool_size * config.rollout_length
    each, actor_width = BYTES_A_WEIGHT, max(config.actor.widths)
    film = "film" in (config.actor.conditioning, config.critic.conditioning)
    gene_rows = steps if config.sampled_latents else config.pool_size
    needs = {
        "actor": each * weights_of(config.actor, features, plan.env.actions.size),
        "critic": each * weights_of(config.critic, features, 1),
        "value_bins": each * bins * config.critic.widths[-1]
        + 12 * max(bins - _USUAL_BINS, 0) * steps / plan.minibatch_count,
        "gene_size": each * config.gene_size * (2 * actor_width + 4 * config.gene_size * film)
        + 12 * config.gene_size * gene_rows,
        "options": (config.options.count - 1 if config.options else 0)
        * (bins + plan.env.actions.size)
        * (each * actor_width + 12 * steps / plan.minibatch_count),
        "num_genes": 4 * config.pool_size**2,  # tournaments
        # Only what the extra ones add, or these would hide that there are too many environments.
        "fitness_episodes": 8 * (config.fitness_episodes - 1) * steps,
        "epochs": 16 * max(config.epochs - _USUAL_EPOCHS, 0) * steps,
    }
    if config.traits:
        needs["traits"] = each * 3 * novelty.WIDTH * features
    for name, addon in config.all_addons.items():
        weights, per_step = addon.footprint(features, actor_width)
        needs[name] = each * weights + 4 * per_step * steps
    return needs


def _bytes_for_each_env(plan: Plan) -> float:
    """An estimate for one more environment of each gene on a device."""
    config, env = plan.config, plan.env
    features = env.observations.size
    activations = 2 * features + 3 * min(config.value_bins, _USUAL_BINS)
    for network in (config.actor, config.critic):
        activations += sum(network.widths) * (10 if network.torso == "lime" else 3)
        activations += 12 * network.widths[-1] * bool(network.memory)
        activations += 6 * features * (network.encoder is not None)
    state = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state))
    stored = state[1].dtype.itemsize / 4
    step_size = (
        3 * features * stored + 2 * env.actions.size + 12 + activations / plan.minibatch_count
    )
    step_size += 4 * min(config.epochs, _USUAL_EPOCHS)
    step_size += features + novelty.WIDTH if config.traits else 0
    columns = config.pool_size + (config.master.followers if config.master else 0)
    return 4 * columns * (3 * state_size + config.rollout_length * step_size)
