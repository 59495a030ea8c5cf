"""Refusing settings and users' code that cannot work, before anything compiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from epo_jax.addons import Context
from epo_jax.addons.group import AddOns
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import check_fit, largest_divisor
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.defaults import NOT_WITH_TRAITS
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.sizing import check_memory_of
from epo_jax.algorithms.epo.state import first_state
from epo_jax.algorithms.starting import try_modules
from epo_jax.algorithms.trainer import Calls
from epo_jax.data.batch import Batch
from epo_jax.data.rollout import collect
from epo_jax.fingerprints import fixed_numbers
from epo_jax.networks.user_modules import Trial
from epo_jax.ops.genetics import Evolution
from epo_jax.ops.lineage import Lineage
from epo_jax.settings import ConfigError, is_built_in, is_tracer

_TRIGGER_TRIALS = 16
_TRIAL_ENVS = 3
_ATTRIBUTES = ("learning_rate", "weight_decay", "clipped", "restarts", "needs_sequences")


def check_pool(config: Config) -> None:
    genes, evolution = config.pool_size, config.evolution
    islands = evolution.islands if evolution else 1
    if genes == 1:
        names = ["master", "traits", "gene_learning", "gene_initializer", "unit_genes", "fitness"]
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
    if config.traits:
        _check_traits(config)


def _check_traits(config: Config) -> None:
    """Genes with traits are mostly alike, and are selected by rules of their own."""
    unused = {name: getattr(config, name) != getattr(Config, name) for name in NOT_WITH_TRAITS}
    if config.evolution:
        for field in dataclasses.fields(Evolution):
            value = getattr(config.evolution, field.name)
            if field.name not in ("every", "mutation") and not is_tracer(value):
                unused[f"evolution.{field.name}"] = bool(np.any(value != field.default))
    for name in filter(unused.get, unused):
        raise ConfigError(
            f"{name} does not apply to genes with traits. Leave it out, or use traits=None."
        )


def check_plan(plan: Plan, memory: float) -> None:
    config = plan.config
    check_fit(config, plan.env, {"actor": config.actor, "critic": config.critic})
    plan.addons.check(plan.env, _gene_size(config) > 0)
    weights = {name: trial.weights for name, trial in _modules(plan).items()}
    check_memory_of(plan, memory, weights)
    shapes = {
        "gene_initializer": (config.pool_size, config.gene_size),
        "fitness": (config.pool_size,),
        "evolution.trigger": (),
    }
    for name, call in _functions(plan).items():
        found = jax.eval_shape(call)
        if name == "evolution.trigger":
            found = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), found)
        if getattr(found, "shape", None) != shapes[name]:
            raise ConfigError(
                f"{name} must return an array of shape {shapes[name]}, but returns {found}."
            )


def user_calls(plan: Plan) -> Calls:
    modules = {name: trial.call for name, trial in _modules(plan).items()}
    return _functions(plan) | modules | _addons(plan)


def _gene_size(config: Config) -> int:
    return config.gene_size if config.num_genes > 1 or config.sampled_latents else 0


def _modules(plan: Plan) -> dict[str, Trial]:
    networks = plan.config.actor, plan.config.critic
    if not any(network.has_modules for network in networks):
        return {}
    return try_modules(plan.new_agent, _gene_size(plan.config))


def _functions(plan: Plan) -> Calls:
    config, calls = plan.config, {}
    genes, episodes = config.pool_size, plan.envs * plan.devices * config.fitness_episodes
    if draw := config.gene_initializer:
        calls["gene_initializer"] = lambda: draw(jax.random.key(0), (genes, config.gene_size))
    if fitness := config.fitness:
        calls["fitness"] = lambda: fitness(_numbers(genes, episodes))
    if config.evolution and (trigger := config.evolution.trigger):
        shape = _TRIGGER_TRIALS, genes // config.evolution.islands
        calls["evolution.trigger"] = lambda: jax.vmap(trigger)(
            _numbers(*shape) * jnp.logspace(-3, 3, _TRIGGER_TRIALS)[:, None]
        )
    return calls


def _numbers(rows: int, columns: int) -> jax.Array:
    return 1 + 2 * jnp.sin(jnp.arange(rows * columns, dtype=jnp.float32)).reshape(rows, columns)


def _addons(plan: Plan) -> Calls:
    """For each add-on of the user's, all its hooks on made-up steps."""
    addons = {name: x for name, x in plan.addons.members.items() if not is_built_in(x)}
    if not addons:
        return {}
    small = plan.replace(devices=1, envs=_TRIAL_ENVS)

    def example() -> tuple[Policy, Batch, Any]:
        state, key = first_state(small, jnp.zeros(2, jnp.uint32), None), jax.random.key(0)
        policy, rollout = state.policy, state.per_device.rollout
        player = policy.agent, policy.params, policy.genome
        _, steps = collect(small.env, *player, rollout, key, small.config.rollout_length)
        batch = Batch.of(steps, rollout.memory)
        batch = batch.replace(
            value=batch.reward, advantage=batch.reward, scaled_advantage=batch.reward
        )
        outputs = policy.agent.unroll(policy.params, policy.genome, rollout.memory, steps)
        return policy, batch, outputs

    shapes = jax.eval_shape(example)

    def hooks(name: str) -> Callable[[], Any]:
        def call() -> Any:
            # Its floats are made up too: they are settings, and a new value compiles nothing.
            group = AddOns({name: fixed_numbers(jax.eval_shape(lambda: addons[name]))})
            (policy, batch, outputs), key = fixed_numbers(shapes), jax.random.key(0)
            context = Context(policy, jnp.zeros((), jnp.int32), small.shape, None)
            states = {name: fixed_numbers(group.init(name, key, context))}
            states, batch = group.on_rollout(states, batch, key, context)
            views = ((batch.trajectory.observation, outputs.encoded),) * plan.addons.views
            whole = batch.replace(views=views), outputs
            whole = small.minibatches.take(jnp.arange(_TRIAL_ENVS), whole)
            return (
                [getattr(group.members[name], field) for field in _ATTRIBUTES],
                batch.reward,
                group.transform(whole[0], key, context).trajectory.observation,
                group.losses(states, *whole, key, context),
                group.edit_weights(name, policy.params["actor"], key, context),
                group.on_generation_end(
                    name, states[name], Lineage.unchanged(small.shape[1]), context
                ),
            )

        return call

    named = plan.config.addons or {}
    return {f"addons.{name}" if name in named else name: hooks(name) for name in addons}
