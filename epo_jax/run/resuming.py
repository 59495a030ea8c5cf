"""Between a run in memory, on however many hosts, and its folder."""

import contextlib
import math
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from epo_jax.algorithms.trainer import AnyState, Trainer
from epo_jax.envs import Task
from epo_jax.fingerprints import is_key
from epo_jax.naming import changed_shape, named_leaves
from epo_jax.run.hosts import Hosts
from epo_jax.settings import ConfigError
from epo_jax.store import checkpoints
from epo_jax.store.arrays import Arrays, from_arrays, to_arrays
from epo_jax.store.checkpoints import Checkpoint
from epo_jax.store.folder import CHECKPOINTS, Folder
from epo_jax.store.identity import Identity
from epo_jax.store.tables import Table


def save(hosts: Hosts, folder: Folder, state: AnyState, new_metrics: Table) -> None:
    """Each host writes its own devices' state. The first comes last, and adds what is shared."""
    count = 1 if state.per_device is None else hosts.count
    generation, stamp = int(state.generation), hosts.from_first(lambda: uuid.uuid4().hex)

    def save_part() -> None:
        if 0 < hosts.index < count:
            folder.save_part(generation, hosts.index, stamp, to_arrays(state.per_device, "device"))

    hosts.on_each(save_part)
    oldest = hosts.from_first(
        lambda: folder.save(Checkpoint(to_arrays(state), new_metrics, count, stamp))
    )
    hosts.on_each(lambda: checkpoints.drop_parts(folder.path / CHECKPOINTS, before=oldest))


def open_folder(
    hosts: Hosts, folder: Folder, asked: Identity, stack: contextlib.ExitStack
) -> Checkpoint | None:
    """The first host holds the folder until `stack` closes. All get the checkpoint, if any."""

    def fields() -> dict[str, Any] | None:
        checkpoint = folder.open(asked, stack)
        return checkpoint._asdict() if checkpoint else None

    found = hosts.from_first(fields)
    return Checkpoint(**found) if found else None


def changed_params(stored: Arrays, env: Task) -> Iterator[str]:
    """Words for each of the environment's params that differs from those in a policy's arrays."""
    for name, value in to_arrays(env.params).items():
        old = stored.get(f"env/params/{name}")
        if old is None:
            continue
        if value.dtype.kind == "f" and old.dtype.kind == "f":  # a Python float has more digits
            value = value.astype(old.dtype)
        if not np.array_equal(old, value, equal_nan=True):
            yield f"env_params.{name.replace('/', '.')} is {old!s} there, not {value!s}"


def read_shared(arrays: Arrays, like: AnyState, env: Task) -> AnyState:
    """The stored state without `per_device`."""
    # A later version of the environment may have params that the stored one lacks.
    arrays = to_arrays(env, "policy/env") | to_arrays(env, "record/policy/env") | arrays
    return from_arrays(arrays, like.replace(per_device=None))


def resumed(
    hosts: Hosts, folder: Folder, trainer: Trainer, fresh: AnyState, checkpoint: Checkpoint
) -> AnyState:
    """The stored state, on the devices that `fresh` is on."""
    stored = read_shared(checkpoint.state, fresh, trainer.env)
    if change := changed_shape(stored, fresh.replace(per_device=None)):
        raise ConfigError(
            f"The stored run does not fit this one: {change}. The environment and the code that it "
            "was trained with would work."
        )
    per_device = fresh.per_device
    if per_device is not None:
        _check_size(hosts, trainer, per_device, checkpoint)
        if own := _own_episodes(hosts, folder, per_device, checkpoint):
            per_device = trainer.with_new_episodes(own, per_device) if trainer.env.on_host else own
    return jax.tree.map(_placed, stored.replace(per_device=per_device), fresh)


def _check_size(hosts: Hosts, trainer: Trainer, fresh: Any, checkpoint: Checkpoint) -> None:
    arrays = named_leaves(fresh, "device")
    name = min(arrays.keys() & checkpoint.state.keys(), key=lambda name: arrays[name].size)
    devices, each = checkpoint.state[name].shape[:2]
    before, now = checkpoint.hosts * devices * each, hosts.count * math.prod(arrays[name].shape[:2])
    if before != now:
        raise ConfigError(
            f"The stored run has {before} environments for each gene, and on {trainer.devices} "
            f"device(s) it would have {now}. The {checkpoint.hosts * devices} that it had "
            "would work."
        )


def _own_episodes(hosts: Hosts, folder: Folder, fresh: Any, checkpoint: Checkpoint) -> Any:
    """This host's share of the stored `per_device`, or None if new episodes must start."""
    path, arrays = folder.path / CHECKPOINTS, None
    if checkpoint.hosts == hosts.count:
        arrays = checkpoints.read_part(path, checkpoint, hosts.index)
    if hosts.largest(arrays is None)[0]:
        whole = hosts.from_first(lambda: checkpoints.read_parts(path, checkpoint))
        if whole is None:
            warnings.warn(
                f"A host's part of checkpoint {checkpoint.generation} in {folder.path} is missing "
                "or damaged. The run goes on with new episodes.",
                stacklevel=4,
            )
            return None
        arrays = {name: hosts.own_part(_by_env(x)) for name, x in whole.items()}
    else:
        arrays = jax.tree.map(_by_env, arrays)

    assert arrays is not None
    devices = len(jax.tree.leaves(fresh)[0])
    arrays = {name: np.stack(np.split(x, devices)) for name, x in arrays.items()}
    stored = from_arrays(arrays, fresh, "device")
    return None if changed_shape(stored, fresh) else stored


def _by_env(array: np.ndarray) -> np.ndarray:
    """From [devices, environments, ...] to one axis of environments."""
    return array.reshape(len(array) * array.shape[1], *array.shape[2:])


def _placed(array: Any, like: Any) -> Any:
    return jax.device_put(array if is_key(like) else array.astype(like.dtype), like.sharding)
