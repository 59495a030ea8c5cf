"""`load`: a run from its folder."""

import math
import os
from typing import Any

import jax
import numpy as np

from epo_jax.algorithms import METHODS
from epo_jax.run import devices as pool
from epo_jax.run import identity, resuming
from epo_jax.run.train import Result
from epo_jax.settings import ConfigError
from epo_jax.store import checkpoints
from epo_jax.store.checkpoints import under
from epo_jax.store.folder import CHECKPOINTS, local_path, read_record
from epo_jax.store.stored_config import from_json, is_code, without_code


def load(run_dir: str | os.PathLike[str], env: Any = None) -> Result:
    """A run as of its last checkpoint. `env` is needed only if the run was not given an id.

    load("runs/cartpole").policy.act(obs)
    """
    folder = local_path(run_dir)
    record = read_record(folder)
    stored, settings = record["config"], without_code(record["config"]) | identity.inherited(record)
    if env is None and is_code(stored["env"]):
        raise ConfigError(f"{folder} was trained on a {stored['env']['$python']}. Pass one as env.")
    if env is not None:
        settings["env"] = env
        if not (isinstance(env, str) or callable(env)):  # an instance has had its arguments
            settings["env_kwargs"] = None
    cls: Any = next(cls for cls, method in METHODS.items() if method.name == record["algorithm"])
    plan = METHODS[cls].make_plan(from_json(cls, settings), record["devices"], math.inf)
    _, arrays = checkpoints.restore(folder / CHECKPOINTS) or (0, None)
    if arrays is None:
        raise ConfigError(f"{folder} has no checkpoint yet.")

    like = jax.eval_shape(METHODS[cls].init, plan.replace(devices=1), jax.random.PRNGKey(0))
    if is_code(stored["optimizer"]):  # its state's classes are unknown, so it stays named arrays
        like = _with_optimizer_states(like, arrays)
    state = resuming.read_state(arrays, like, plan.env)
    if jax.tree.map(np.shape, state.policy.params) != jax.tree.map(np.shape, like.policy.params):
        raise ConfigError(f"env={env!r} does not fit the networks in {folder}.")
    state = jax.device_put(state)
    return Result(state, state.policy, under(arrays, "metrics/"))


def _with_optimizer_states(state: pool.State, arrays: checkpoints.Arrays) -> pool.State:
    holder = "learner" if hasattr(state, "learner") else "members"
    stored = under(arrays, f"state/{holder}/optimizer_states/")
    return state.replace(**{holder: getattr(state, holder).replace(optimizer_states=stored)})
