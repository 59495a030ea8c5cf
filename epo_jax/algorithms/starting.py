"""The policy that a run starts with: a new one, or one that the user brings."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.actor_critic import ActorCritic
from epo_jax.agents.genome import Genome, LatentGenome
from epo_jax.agents.option_critic import OptionCritic, Options
from epo_jax.agents.policy import Policy, check_gene
from epo_jax.algorithms.common import AgentSettings
from epo_jax.algorithms.trainer import Trainer
from epo_jax.envs import Task
from epo_jax.envs.actions import Discrete, MultiDiscrete
from epo_jax.fingerprints import fixed_numbers
from epo_jax.naming import changed_shape
from epo_jax.networks import Actor, Network
from epo_jax.networks.heads import TwinCritic
from epo_jax.networks.user_modules import TRIAL_ROWS, Trial, try_out
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.settings import ConfigError, is_auto, is_tracer


def actor_only(config: AgentSettings, env: Task, own_noise: bool = False) -> ActorCritic:
    """An agent without a critic or statistics."""
    space, zero = env.actions, jnp.zeros((), jnp.float32)
    if isinstance(space, Discrete):
        actor = Actor(config.actor, "categorical", space.size)
    elif isinstance(space, MultiDiscrete):
        actor = Actor(config.actor, "choices", space.choices)
    else:
        head, own_noise = config.continuous_head, own_noise and config.continuous_head == "gaussian"
        actor = Actor(config.actor, head, space.numbers, own_noise, space.choices)
    return ActorCritic(
        observation_moments=None,
        observation_clip=jnp.asarray(config.observation_clip, jnp.float32),
        value_range=ValueRange(zero, zero, fixed=False),
        temperature=zero + 1,
        observations=env.observations,
        actions=jax.tree.map(lambda bound: None, space),
        actor=actor,
    )


def random_policy(env: Task) -> Policy:
    """Uniform among the legal choices, and a Gaussian around the middle for numbers."""
    agent = actor_only(AgentSettings(env=None, actor=Network(width=1, depth=1)), env)
    params = jax.tree.map(jnp.zeros_like, jax.eval_shape(agent.init, jax.random.key(0), Genome()))
    return Policy(agent, params, Genome(), jnp.zeros((), jnp.int32), env)


def try_modules(agent: ActorCritic, gene_size: int) -> dict[str, Trial]:
    """The user's torsos and encoders by name, or a `ConfigError` for one that cannot serve."""

    def rows(size: int) -> Array:
        return fixed_numbers(jax.ShapeDtypeStruct((TRIAL_ROWS, size), jnp.float32))

    def observations(role: str) -> Any:
        return agent.reads(role).unflatten(4 * rows(agent.reads(role).size))

    trials = {}
    for role, module in agent.networks.items():
        encoder, torso = module.network.encoder, module.network.torso
        if isinstance(encoder, nn.Module):
            name = f"{role}.encoder"
            trials[name] = try_out(name, encoder, functools.partial(observations, role), flat=False)
        if isinstance(torso, nn.Module):
            name, size = f"{role}.torso", agent.input_size(role) + gene_size
            trials[name] = try_out(name, torso, functools.partial(rows, size), flat=True)
    return trials


def first_policy(
    trainer: Trainer,
    agent: ActorCritic,
    genome: Genome,
    key: Array,
    observations: Array,
    start: Policy | None,
) -> Policy:
    """New weights, under those that `start` has. `observations` are [samples, genes, features]."""
    if trainer.config.normalize_observations and not agent.scales_pictures:
        moments = RunningMoments.guess(observations.astype(jnp.float32), trainer.axis)
        agent = agent.replace(observation_moments=moments)
    modules = [digest for name, digest in trainer.code if name.partition(".")[0] in agent.networks]
    agent = agent.replace(code=tuple(modules))
    policy = Policy(agent, agent.init(key, genome), genome, jnp.zeros((), jnp.int32), trainer.env)
    return policy if start is None else _adopt(policy, start)


def infer_from_policy[AnyConfig: AgentSettings](config: AnyConfig, start: Policy) -> AnyConfig:
    """The config with the settings that `start`'s weights imply, where it left them at default."""
    if not isinstance(start, Policy):
        raise ConfigError(f"init={start!r} must be a policy, such as load(run_dir).policy.")
    check_gene(start, None)
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    if "actor" not in start.params or config.learns_encoder_alone:
        return _with_encoder_of(config, _agent(start).actor.network)
    changes = {name: value for name, value in _implied(start).items() if name in defaults}
    for name, value in changes.items():
        asked = getattr(config, name)
        if asked == defaults[name]:
            continue
        if isinstance(value, Network):
            conditioning = asked.conditioning or value.conditioning
            asked = dataclasses.replace(asked, conditioning=conditioning)
            asked = asked.where_auto(layer_norm=value.layer_norm and asked.torso == "mlp")
        if isinstance(value, Options) and asked.count == value.count:
            changes[name] = asked
        elif isinstance(value, Network) and _without_modules(asked) == _without_modules(value):
            changes[name] = asked  # the user's modules may have been edited, if the weights fit
        elif asked != value:
            raise ConfigError(
                f"{name}={getattr(config, name)!r} does not fit the policy in init. "
                f"{name}={value!r} would work."
            )
    # The weights do not depend on these, so a value that the user chose stands.
    span = start.value_range
    ranges = {
        "observation_clip": _agent(start).observation_clip,
        "value_range": (span.low, span.high) if span.fixed else None,
    }
    for name in ranges.keys() & defaults.keys():
        chosen = getattr(config, name)
        if not is_tracer(chosen) and chosen == defaults[name]:
            changes[name] = ranges[name]
    # Traits would make all genes copies of one, and so lose what the others have learnt.
    if start.genome.traits is None and is_auto(getattr(config, "traits", None)):
        changes["traits"] = None
    return dataclasses.replace(config, **changes)


def _with_encoder_of[AnyConfig: AgentSettings](config: AnyConfig, given: Network) -> AnyConfig:
    """All networks get that encoder if none has one, and each that has one gets its latents."""
    networks = {role: x for role, x in vars(config).items() if isinstance(x, Network)}
    readers = [role for role, x in networks.items() if x.encoder is not None] or list(networks)
    changes: dict[str, Any] = {
        role: networks[role].with_encoder(given.latents, given.encoder) for role in readers
    }
    return dataclasses.replace(config, **changes)


def _agent(policy: Policy) -> ActorCritic:
    assert isinstance(policy.agent, ActorCritic)
    return policy.agent


def _without_modules(network: Network) -> list[Any]:
    return [nn.Module if isinstance(x, nn.Module) else x for _, x in sorted(vars(network).items())]


def _implied(start: Policy) -> dict[str, Any]:
    agent, sampled = _agent(start), isinstance(start.genome, LatentGenome)
    implied: dict[str, Any] = {"actor": agent.actor.network, "sampled_latents": sampled}
    if not sampled:
        implied["num_genes"] = start.num_genes
    parts = start.env.observations.parts
    if any(part.as_numbers or part.choices for part in parts):
        implied["one_hot_all"] = not any(part.as_numbers for part in parts)
    if not start.env.reading.roles:
        implied["observation_roles"] = False
    if start.genes is not None:
        implied["gene_size"] = start.genome.gene_size
    if agent.actor.head in ("gaussian", "beta"):
        implied["continuous_head"] = agent.actor.head
    if agent.encoders:
        implied["share_encoder"] = agent.share_encoder
    if not agent.scales_pictures:
        implied["normalize_observations"] = agent.observation_moments is not None
    if isinstance(agent, OptionCritic):
        implied["options"] = Options(count=agent.options)
    if agent.critic is not None:
        implied["critic"] = agent.critic.network
    if agent.critic is not None and not isinstance(agent.critic, TwinCritic):
        bins = agent.critic.bins
        implied["value_loss"] = "hl_gauss" if bins > 1 else "mse"
        if bins > 1:
            implied["value_bins"] = bins
    return implied


def _adopt(policy: Policy, start: Policy) -> Policy:
    agent, offered = _agent(policy), {"critic_encoder": start.params.get("encoder")} | start.params
    if isinstance(agent.critic, TwinCritic) != isinstance(_agent(start).critic, TwinCritic):
        offered.pop("critic", None)  # Q values and state values cannot stand in for each other
    if agent.decoder != _agent(start).decoder:
        offered.pop("decoder", None)
    params: dict[str, Any] = {
        name: offered[name] for name in policy.params if offered.get(name) is not None
    }
    if "actor" in params:
        ours, theirs = (_kinds(p) for p in (policy, start))
        if ours != theirs:
            raise ConfigError(f"The policy in init has {theirs}, but this run has {ours}.")
        if "log_deviation" in params["actor"]:
            noise = params["actor"]["log_deviation"]
            if _agent(start).actor.own_noise and not agent.actor.own_noise:
                noise = noise[start.fittest]
            noise = jnp.broadcast_to(noise, policy.params["actor"]["log_deviation"].shape)
            params["actor"] = params["actor"] | {"log_deviation": noise}
        agent = agent.replace(observation_moments=start.observation_moments)
        genome = start.genome.replace(traits=policy.genome.traits)
        policy = policy.replace(genome=genome, fittest=start.fittest)
    if "critic" in params and not agent.value_range.fixed:
        agent = agent.replace(value_range=start.value_range.replace(fixed=False))
    change = changed_shape(params, {name: policy.params[name] for name in params})
    if change or not params:
        raise ConfigError(
            f"The weights in init do not fit this run: {change or 'it has no encoder'}. The same "
            "networks, on observations of the same shape, would work."
        )
    return policy.replace(agent=agent, params=policy.params | params)


def _kinds(policy: Policy) -> str:
    actor, genes = _agent(policy).actor, "no genes" if policy.genes is None else "genes"
    return (
        f"{policy.env.observations.size} features, {genes} and a {actor.head} head over "
        f"{actor.actions} action(s){f' and the choices {actor.choices}' if actor.choices else ''}"
    )
