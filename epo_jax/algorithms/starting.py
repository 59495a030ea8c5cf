"""The policy that a run starts with: a new one, or one that the user brings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import AgentSettings, AnyConfig, BasePlan
from epo_jax.envs import Environment
from epo_jax.envs.spaces import Discrete, MultiDiscrete
from epo_jax.networks import Actor, Network
from epo_jax.networks.layers import new_params
from epo_jax.networks.memory import RecurrentInput
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.settings import ConfigError, is_tracer


def blank_policy(config: AgentSettings, env: Environment, own_noise: bool = False) -> Policy:
    """A policy without weights, genes or a critic."""
    space, zero = env.actions, jnp.zeros((), jnp.float32)
    if isinstance(space, Discrete):
        actor = Actor(config.actor, "categorical", space.size)
    elif isinstance(space, MultiDiscrete):
        actor = Actor(config.actor, "choices", space.choices)
    else:
        head = config.continuous_head
        actor = Actor(config.actor, head, space.size, own_noise and head == "gaussian")
    return Policy(
        params={},
        genes=None,
        fittest=jnp.zeros((), jnp.int32),
        observation_moments=None,
        observation_clip=jnp.asarray(config.observation_clip, jnp.float32),
        value_range=ValueRange(zero, zero, fixed=False),
        temperature=zero + 1,
        env=env,
        actor=actor,
        critic=None,
    )


def with_weights(
    plan: BasePlan, policy: Policy, key: Array, observations: Array, start: Policy | None
) -> Policy:
    """New weights, under those that `start` has. `observations` are [samples, genes, features]."""
    if plan.config.normalize_observations and not policy.encoders:
        moments = RunningMoments.guess(observations.astype(jnp.float32), plan.axis)
        policy = policy.replace(observation_moments=moments)
    policy = policy.replace(params=new_params(key, _examples(policy)))
    return policy if start is None else _adopt(policy, start)


def infer_from_policy(config: AnyConfig, start: Policy) -> AnyConfig:
    """The config with the settings that `start`'s weights imply, where it left them at default."""
    if not isinstance(start, Policy):
        raise ConfigError(f"init={start!r} must be a policy, such as load(run_dir).policy.")
    start.check_gene(None)
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    changes = {}
    for name, value in _implied(start).items():
        asked = getattr(config, name, value)
        if isinstance(value, Network) and asked.conditioning is None:
            asked = dataclasses.replace(asked, conditioning=value.conditioning)
        if name in defaults and asked != value and getattr(config, name) != defaults[name]:
            raise ConfigError(
                f"{name}={getattr(config, name)!r} does not fit the policy in init. "
                f"{name}={value!r} would work."
            )
        changes[name] = value
    if "actor" in start.params:
        changes |= _ranges(start, config, defaults)
    return dataclasses.replace(config, **{k: v for k, v in changes.items() if k in defaults})


def _implied(start: Policy) -> dict[str, Any]:
    if "actor" not in start.params:
        return {}
    implied: dict[str, Any] = {
        "actor": start.actor.network,
        "sampled_latents": start.sampled_latents,
    }
    if not start.sampled_latents:
        implied["num_genes"] = start.num_genes
    parts = start.env.observations.parts
    if any(part.as_numbers or part.choices for part in parts):
        implied["one_hot_all"] = not any(part.as_numbers for part in parts)
    if start.genes is not None:
        implied["gene_size"] = start.genes.shape[-1]
    if start.actor.head in ("gaussian", "beta"):
        implied["continuous_head"] = start.actor.head
    if start.encoders:
        implied["share_encoder"] = start.share_encoder
    else:
        implied["normalize_observations"] = start.observation_moments is not None
    if start.critic is not None:
        implied["critic"], bins = start.critic.network, start.critic.bins
        implied |= (
            {"value_loss": "hl_gauss", "value_bins": bins} if bins > 1 else {"value_loss": "mse"}
        )
    return implied


def _ranges(start: Policy, config: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """Settings that are numbers in the policy too. Those that the user chose stand."""
    span = start.value_range
    found = {
        "observation_clip": start.observation_clip,
        "value_range": (span.low, span.high) if span.fixed else None,
    }
    chosen = {name: getattr(config, name) for name in found if name in defaults}
    return {k: found[k] for k, v in chosen.items() if not is_tracer(v) and v == defaults[k]}


def _examples(policy: Policy) -> dict[str, tuple[Any, ...]]:
    """For each part of the policy, its module and inputs of the right shapes."""

    def zeros(size: int) -> Array:
        return jnp.zeros((1, policy.num_genes, size), jnp.float32)

    examples: dict[str, tuple[Any, ...]] = {}
    for role, module in policy.networks.items():
        x, recall = zeros(policy.env.observations.size), None
        if role in policy.encoders:
            encoder = policy.encoder(role)
            examples[policy.encoders[role]] = encoder, x
            x = zeros(jax.eval_shape(encoder.init_with_output, jax.random.key(0), x)[0].shape[-1])
        if role in policy.memory_sizes:
            recall = RecurrentInput(
                zeros(policy.memory_sizes[role]), zeros(policy.env.actions.size + 1)
            )
        examples[role] = module, x, policy.genes, recall
    return examples


def _adopt(policy: Policy, start: Policy) -> Policy:
    offered = {"critic_encoder": start.params.get("encoder")} | start.params
    params = {name: part for name in policy.params if (part := offered.get(name))}
    if "actor" in params:
        ours, theirs = (_kinds(p) for p in (policy, start))
        if ours != theirs:
            raise ConfigError(f"The policy in init has {theirs}, but this run has {ours}.")
        if "log_deviation" in params["actor"]:  # the master gives each gene its own
            noise = params["actor"]["log_deviation"]
            noise = (
                noise[start.fittest] if start.actor.own_noise > policy.actor.own_noise else noise
            )
            noise = jnp.broadcast_to(noise, policy.params["actor"]["log_deviation"].shape)
            params["actor"] = params["actor"] | {"log_deviation": noise}
        policy = policy.replace(
            genes=start.genes, fittest=start.fittest, observation_moments=start.observation_moments
        )
    if "critic" in params and not policy.value_range.fixed:
        policy = policy.replace(value_range=start.value_range.replace(fixed=False))
    shapes = [jax.tree.map(jnp.shape, {k: p[k] for k in params}) for p in (params, policy.params)]
    if not params or shapes[0] != shapes[1]:
        theirs, ours = (jax.tree.map(jnp.shape, p.params.get("encoder")) for p in (start, policy))
        raise ConfigError(
            f"The weights in init do not fit this run. Their encoder is {theirs}, and the run's is "
            f"{ours}. Network(encoder='conv') on pictures of the same shape would work."
        )
    return policy.replace(params=policy.params | params)


def _kinds(policy: Policy) -> str:
    genes = "no genes" if policy.genes is None else "genes"
    return (
        f"{policy.env.observations.size} features, {genes} and a {policy.actor.head} head over "
        f"{policy.actor.actions} action(s)"
    )
