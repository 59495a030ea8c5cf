"""A policy as one small file: its arrays, and as JSON all that is needed to call them."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from epo_jax.agents.actor_critic import ActorCritic
from epo_jax.agents.genome import Genome, LatentGenome
from epo_jax.agents.option_critic import OptionCritic, Options
from epo_jax.agents.policy import Policy
from epo_jax.agents.soft import SoftActorCritic
from epo_jax.envs.declared import Reading
from epo_jax.envs.task import Spaces
from epo_jax.naming import changed_shape, named_leaves
from epo_jax.networks import Actor, Critic, Network
from epo_jax.networks.decoders import Decoder
from epo_jax.networks.heads import TwinCritic
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.settings import ConfigError, suggest
from epo_jax.store import files, stored_spaces
from epo_jax.store.arrays import Arrays, from_arrays, to_arrays, under
from epo_jax.store.stored_config import from_json, is_code, to_json

FORMAT = 1
_ABOUT = "epo_jax_policy"


def save(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write a policy, or a vmapped batch of them, without its environment or any code.

    save(result.policy, "policy.npz")
    """
    if not isinstance(policy, Policy):
        raise ValueError(f"policy={policy!r} must be a policy, such as result.policy.")
    arrays = to_arrays(policy.replace(env=policy.env.replace(params=None)))
    about = np.frombuffer(json.dumps(_about(policy)).encode(), np.uint8)
    files.write_npz(Path(path).expanduser(), arrays | {_ABOUT: about})


def read(path: str | os.PathLike[str], networks: Mapping[str, Any]) -> Policy:
    """`networks` has the "actor" and the "critic", where they have modules of the user's."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise ValueError(f"{path} is a folder. For a run's, load(path).policy would work.")
    file.stat()  # a missing file is not a damaged one
    try:
        arrays = files.read_npz(file)
        about = json.loads(arrays.pop(_ABOUT).tobytes())
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is no policy that save wrote: {error}") from None
    if about["format"] > FORMAT:
        raise ValueError(f"{path} is in format {about['format']}. A newer epo_jax would work.")
    for name in networks.keys() - about["networks"]:
        raise ConfigError(f"{name!r} is not a network there. {suggest(name, about['networks'])}")
    chosen = {
        role: _network(path, role, stored, networks.get(role))
        for role, stored in about["networks"].items()
    }
    like = _template(about, chosen, arrays)
    first = (0,) * arrays["fittest"].ndim
    stored = {name: x[first] for name, x in under(arrays, "params/").items()}
    stored = {name: x for name, x in stored.items() if name.partition("/")[0] in like.params}
    if change := changed_shape(stored, named_leaves(like.params)):
        raise ConfigError(f"{' and '.join(networks)} does not fit the weights in {path}: {change}.")
    return jax.device_put(from_arrays(arrays, like))


def _about(policy: Policy) -> dict[str, Any]:
    agent: Any = policy.agent
    actor, decoder = agent.actor, agent.decoder
    return {
        "format": FORMAT,
        "observations": stored_spaces.observations_to_json(agent.observations),
        "actions": stored_spaces.actions_to_json(policy.env.actions),
        "reading": list(policy.env.reading),
        "host_types": policy.env.host_types,
        "networks": {role: to_json(module.network) for role, module in agent.networks.items()},
        "groups": list(policy.params),
        "head": [actor.head, actor.actions, actor.own_noise, actor.choices],
        "bins": agent.critic and agent.critic.bins,
        "twin_critic": isinstance(agent.critic, TwinCritic),
        "options": getattr(agent, "options", None),
        "decoder": decoder and [decoder.variational, decoder.logits, decoder.gap],
        "share_encoder": agent.share_encoder,
        "fixed_range": agent.value_range.fixed,
        "sampled_latents": isinstance(policy.genome, LatentGenome),
    }


def _network(path: Any, role: str, stored: dict[str, Any], given: Network | None) -> Network:
    modules = {part: x["$python"] for part, x in stored.items() if is_code(x)}
    for part, name in modules.items():
        if not isinstance(given, Network):
            raise ConfigError(
                f"{path} has a {name} as its {role}'s {part}. Pass the policy's Network as {role}."
            )
    plain = {name: x for name, x in stored.items() if name not in modules}
    return from_json(Network, plain | {part: getattr(given, part) for part in modules})


def _template(about: dict[str, Any], networks: dict[str, Network], arrays: Arrays) -> Policy:
    """The policy, with anything in place of its arrays."""
    zero: Any = np.zeros((), np.float32)
    observations = stored_spaces.observations_from_json(about["observations"])
    actions = stored_spaces.actions_from_json(about["actions"])
    critic = TwinCritic if about["twin_critic"] else Critic
    agent = (SoftActorCritic if about["twin_critic"] else ActorCritic)(
        observation_moments=RunningMoments.empty()
        if "observation_moments/mean" in arrays
        else None,
        observation_clip=zero,
        value_range=ValueRange(zero, zero, about["fixed_range"]),
        temperature=zero,
        observations=observations,
        actions=jax.tree.map(lambda bound: None, actions),
        actor=Actor(networks["actor"], *stored_spaces.as_tuples(about["head"])),
        critic=about["bins"] and critic(networks["critic"], about["bins"]),
        share_encoder=about["share_encoder"],
    )
    if about["decoder"]:
        agent = agent.replace(decoder=Decoder(agent.reads("actor").pictures, *about["decoder"]))
    if about["options"]:
        agent = OptionCritic.of(agent, Options(count=about["options"]))

    first = (0,) * arrays["fittest"].ndim
    genome = (LatentGenome if about["sampled_latents"] else Genome)(
        genes=arrays["genes"][first] if "genes" in arrays else None,
        places=zero if "places" in arrays else None,
        traits=dict(under(arrays, "traits/")) or None,  # type: ignore[arg-type]
    )
    shapes = jax.eval_shape(agent.init, jax.random.key(0), dataclasses.replace(genome, places=None))
    params = {group: shapes[group] for group in about["groups"] if group in shapes}
    env = Spaces.alone(observations, actions, Reading(*about["reading"]), about["host_types"])
    return Policy(agent, params, genome, zero, env)
