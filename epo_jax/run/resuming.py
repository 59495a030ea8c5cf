"""Between a run in memory and the arrays of a checkpoint."""

import math
from typing import Any

import jax
import numpy as np

from epo_jax.algorithms.common import BasePlan
from epo_jax.run import hosts
from epo_jax.run.checkpoints import Arrays, from_arrays, to_arrays
from epo_jax.run.devices import State
from epo_jax.run.tables import Table
from epo_jax.settings import ConfigError


def snapshot(state: State, metrics: Table) -> Arrays:
    """The whole run. Metrics are in it, so that they can never disagree with the state."""
    shared = to_arrays({"state": state.replace(slots=None), "metrics": metrics})
    return shared | hosts.joined(to_arrays({"state": {"slots": state.slots}}))


def under(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def resumed(plan: BasePlan, fresh: State, arrays: Arrays) -> State:
    """The stored state, on the devices that `fresh` is on."""
    stored = from_arrays(under(arrays, "state/"), fresh)
    slots = fresh.slots
    if slots is not None:
        stored_envs = math.prod(stored.slots.time.shape)
        envs = slots.time.size * jax.process_count()
        if stored_envs != envs:
            raise ConfigError(
                f"The stored run has {stored_envs} environments, and on {plan.devices} device(s) "
                f"it would have {envs}. The {len(stored.slots.time)} that it had would work."
            )
        if not plan.env.on_host:  # or the episodes under way are gone, and new ones start
            slots = jax.tree.map(lambda x, like: hosts.own_part(x, like.shape), stored.slots, slots)
    return jax.tree.map(_placed, stored.replace(slots=slots), fresh)


def _placed(array: Any, like: Any) -> Any:
    if np.shape(array) != like.shape:
        raise ConfigError(
            f"The stored run has an array of shape {np.shape(array)} where this one has "
            f"{like.shape}. The environment that it was trained on would work."
        )
    return jax.device_put(array, like.sharding)
