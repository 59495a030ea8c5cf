"""Between a run in memory and the arrays of a checkpoint."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from epo_jax.algorithms.common import BasePlan
from epo_jax.envs import Environment
from epo_jax.fingerprints import is_key
from epo_jax.run.devices import State
from epo_jax.run.hosts import Hosts
from epo_jax.settings import ConfigError
from epo_jax.store.checkpoints import Arrays, from_arrays, names, to_arrays, under
from epo_jax.store.tables import Table


def snapshot(hosts: Hosts, state: State, metrics: Table) -> Arrays:
    """The whole run. Metrics are in it, so that they can never disagree with the state."""
    shared = to_arrays({"state": state.replace(slots=None), "metrics": metrics})
    return shared | hosts.joined(to_arrays({"state": {"slots": state.slots}}))


def changed_params(stored: Arrays, env: Environment) -> Iterator[str]:
    """Words for each of the environment's params that differs from a policy's stored ones."""
    for name, value in under(to_arrays(env), "params/").items():
        old = stored.get(f"env/params/{name}")
        if old is None:
            continue
        if value.dtype.kind == "f" and old.dtype.kind == "f":  # a Python float has more digits
            value = value.astype(old.dtype)
        if not np.array_equal(old, value, equal_nan=True):
            yield f"env_params.{name.replace('/', '.')} is {old!s} there, not {value!s}"


def read_state(arrays: Arrays, like: State, env: Environment) -> State:
    """The stored state. Episodes that no longer fit the environment's state stay named arrays."""
    arrays = under(arrays, "state/")
    # A later version of the environment may have params that the stored one lacks.
    for policy in {
        name.partition("policy/params/")[0] for name in arrays if "policy/params/" in name
    }:
        arrays = {f"{policy}policy/env/{name}": x for name, x in to_arrays(env).items()} | arrays
    if like.slots is not None and not _episodes_fit(arrays, like):
        episodes = under(arrays, "slots/env_state/") or arrays["slots/env_state"]
        like = like.replace(slots=like.slots.replace(env_state=episodes))
    return from_arrays(arrays, like)


def resumed(hosts: Hosts, plan: BasePlan, fresh: State, arrays: Arrays) -> State:
    """The stored state, on the devices that `fresh` is on."""
    stored, slots = read_state(arrays, fresh, plan.env), fresh.slots
    if slots is not None:
        stored_envs = math.prod(stored.slots.time.shape)
        envs = slots.time.size * hosts.count
        if stored_envs != envs:
            raise ConfigError(
                f"The stored run has {stored_envs} environments, and on {plan.devices} device(s) "
                f"it would have {envs}. The {len(stored.slots.time)} that it had would work."
            )
        # Otherwise the episodes under way are gone, and new ones start.
        if not plan.env.on_host and _episodes_fit(under(arrays, "state/"), fresh):
            slots = jax.tree.map(lambda x, like: hosts.own_part(x, like.shape), stored.slots, slots)
    return jax.tree.map(_placed, stored.replace(slots=slots), fresh)


def _episodes_fit(arrays: Arrays, like: State) -> bool:
    """Whether the stored episodes have the arrays that the environment's state has now."""
    needed = names({"slots": {"env_state": like.slots.env_state}})
    return needed == {name for name in arrays if name.startswith("slots/env_state")}


def _placed(array: Any, like: Any) -> Any:
    if np.shape(array) != like.shape:
        raise ConfigError(
            f"The stored run has an array of shape {np.shape(array)} where this one has "
            f"{like.shape}. The environment that it was trained on would work."
        )
    return jax.device_put(array if is_key(like) else array.astype(like.dtype), like.sharding)
