"""`load` and `load_policy`: a run from its folder, and a policy from its file."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from epo_jax.agents.policy import Policy
from epo_jax.algorithms import TRAINERS, config_class
from epo_jax.envs import imported
from epo_jax.envs.config import takes_kwargs
from epo_jax.naming import changed_shape, named_leaves
from epo_jax.networks import Network
from epo_jax.run import resuming, user_code
from epo_jax.run.evaluate import other_task
from epo_jax.run.train import Result
from epo_jax.settings import ConfigError, suggest
from epo_jax.store import checkpoints, identity, policy_file
from epo_jax.store.arrays import from_arrays, under
from epo_jax.store.folder import CHECKPOINTS, local_path, read_identity
from epo_jax.store.stored_config import from_json, is_code, without_code


def load(run_dir: str | os.PathLike[str], env: Any = None, **code: Any) -> Result:
    """A run as of its last checkpoint.

    A folder holds no code. So pass `env` if the run was not given an id, and `actor` or `critic`
    if they had modules of yours.

        load("runs/cartpole").policy.act(obs)
    """
    folder = local_path(run_dir)
    stored = read_identity(folder)
    config = _config(folder, stored, env, code)
    trainer = TRAINERS[type(config)].create(config, stored["devices"], math.inf)
    checkpoint = checkpoints.restore(folder / CHECKPOINTS)
    if checkpoint is None:
        raise ConfigError(f"{folder} has no checkpoint yet.")

    one_device = user_code.with_digests(trainer).replace(devices=1)
    like = jax.eval_shape(one_device.init, jax.random.PRNGKey(0))
    weights = under(checkpoint.state, "policy/params/")
    if change := changed_shape(weights, named_leaves(like.policy.params)):
        given = " and ".join(["env"] * (env is not None) + list(code)) or "env"
        raise ConfigError(f"{given} does not fit the networks in {folder}: {change}.")
    state = resuming.read_shared(checkpoint.state, like, trainer.env)
    if (parts := checkpoints.read_parts(folder / CHECKPOINTS, checkpoint)) is not None:
        state = state.replace(per_device=from_arrays(parts, like.per_device, "device"))
    state = jax.device_put(state)
    return Result(state, state.policy, checkpoint.metrics)


def load_policy(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    env_params: Any = None,
    **networks: Network,
) -> Policy:
    """What `save` has written. It acts without `env`, which `evaluate` and `render` need.

    The file holds no code. So pass `actor` or `critic` if they had modules of yours.

        load_policy("policy.npz").act(obs)
    """
    policy = policy_file.read(path, networks)
    if env is None and not env_kwargs and env_params is None:
        return policy
    task, batch = other_task(policy.env, env, env_kwargs, env_params), policy.fittest.shape
    if batch:
        task = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + jnp.shape(x)), task)
    return policy.replace(env=task)


def _config(folder: Path, stored: identity.Identity, env: Any, code: dict[str, Any]) -> Any:
    """The stored settings with the caller's code. A policy acts without the rest of the code."""
    cls, settings = config_class(stored["algorithm"]), identity.settled(stored)
    known = [field.name for field in dataclasses.fields(cls)]
    for name in code.keys() - known:
        raise ConfigError(f"{name!r} is not a setting. {suggest(name, known)}")
    if env is None and is_code(settings["env"]):
        raise ConfigError(
            f"{folder} was trained on a {settings['env']['$python']}. Pass one as env."
        )
    if env is None:
        imported.check_stored(settings["env"], folder)
    for role in sorted({"actor", "critic"} & settings.keys() - code.keys()):
        for part, module in settings[role].items():
            if is_code(module):
                raise ConfigError(
                    f"{folder} has a {module['$python']} as its {role}'s {part}. Pass the run's "
                    f"Network as {role}."
                )

    had = without_code(settings)
    settings = {
        name: x for name, x in had.items() if name not in ("addons", "env_processes", *code)
    }
    config = dataclasses.replace(from_json(cls, {"env": None} | settings), **code)
    config = identity.with_choices(config, had, written={})  # for the caller's networks
    if env is None:
        return config
    return dataclasses.replace(
        config, env=env, env_kwargs=config.env_kwargs if takes_kwargs(env) else None
    )
