"""States on disk: a file for each saved generation, and one more for each further host."""

import re
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zstandard import ZstdError

from epo_jax.store import files, format_1, metrics_log, tables
from epo_jax.store.arrays import Arrays, prefixed, under
from epo_jax.store.metrics_log import Extent
from epo_jax.store.tables import Table

KEPT = 3


class Checkpoint(NamedTuple):
    state: Arrays  # with the first host's devices alone
    metrics: Table
    hosts: int
    stamp: str  # in all its files, so that those of another save are not taken for its own

    @property
    def generation(self) -> int:
        return int(self.state["generation"])


def generations(folder: Path) -> list[int]:
    """Those that have a checkpoint, from the oldest."""
    return [generation for generation, _ in _listed(folder)]


def save(folder: Path, checkpoint: Checkpoint, logged: Extent) -> Extent:
    """Its `metrics` are the rows after those `logged`. Returns the log's new extent."""
    folder.mkdir(exist_ok=True)
    extent = metrics_log.extend(folder, logged, checkpoint.metrics)
    last = {name: rows[-1:] for name, rows in checkpoint.metrics.items()}
    facts = {"hosts": checkpoint.hosts, "stamp": checkpoint.stamp, "metrics_crc": extent.crc}
    arrays = prefixed("state/", checkpoint.state) | prefixed("last_metrics/", last)
    arrays |= {name: np.array(value) for name, value in facts.items()}
    files.write_npz(folder / f"{checkpoint.generation}.npz", arrays)
    for _, old in _listed(folder)[:-KEPT]:
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    return extent


def restore(folder: Path) -> Checkpoint | None:
    """The newest that is intact, or None if none was ever written."""
    newest_first = _listed(folder)[::-1]
    for _, path in newest_first:
        try:
            return Checkpoint(*format_1.read(path), 1, "") if path.is_dir() else _read(path)
        except (OSError, ValueError, KeyError, ZstdError) as error:
            message = f"The checkpoint {path} is damaged ({error})."
            warnings.warn(f"{message} Falling back to the one before.", stacklevel=2)
    if newest_first:
        raise OSError(
            f"Every checkpoint in {folder} is damaged. Use another run_dir to start over."
        )
    return None


def set_aside(folder: Path, after: int) -> None:
    """Rename the damaged checkpoints past a generation, so that their places can be written."""
    for generation, path in _listed(folder):
        if generation > after:
            earlier = len(list(folder.glob(f"{generation}.damaged*")))
            path.rename(folder / f"{generation}.damaged{earlier or ''}")


def save_part(folder: Path, generation: int, host: int, stamp: str, state: Arrays) -> None:
    """The state of a further host's devices. It is written before the checkpoint itself."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays = prefixed("state/", state) | {"stamp": np.array(stamp)}
    files.write_npz(folder / f"{generation}.host-{host}.npz", arrays)


def read_part(folder: Path, checkpoint: Checkpoint, host: int) -> Arrays | None:
    """The state of one host's devices, or None if it is not here, or is damaged."""
    if host == 0:
        return prefixed("device/", under(checkpoint.state, "device/"))
    try:
        arrays = files.read_npz(folder / f"{checkpoint.generation}.host-{host}.npz")
    except ValueError:
        return None
    return under(arrays, "state/") if str(arrays.get("stamp")) == checkpoint.stamp else None


def read_parts(folder: Path, checkpoint: Checkpoint) -> Arrays | None:
    """The state of all devices, if every host's part is here."""
    found = [read_part(folder, checkpoint, host) for host in range(checkpoint.hosts)]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        return None
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def drop_parts(folder: Path, before: int) -> None:
    for path in folder.glob("*.host-*.npz"):
        match = re.fullmatch(r"(\d+)\.host-\d+\.npz", path.name)
        if match and int(match[1]) < before:
            path.unlink(missing_ok=True)  # on a shared disk another host may come first


def _listed(folder: Path) -> list[tuple[int, Path]]:
    named = ((path.name.removesuffix(".npz"), path) for path in folder.glob("*"))
    return sorted((int(name), path) for name, path in named if name.isdecimal())


def _read(path: Path) -> Checkpoint:
    arrays, folder = files.read_npz(path), path.parent
    extent = Extent(int(arrays["state/generation"]), int(arrays["metrics_crc"]))
    last, text = under(arrays, "last_metrics/"), folder.parent / tables.NAME
    metrics = metrics_log.read(folder, extent, last, text)
    return Checkpoint(under(arrays, "state/"), metrics, int(arrays["hosts"]), str(arrays["stamp"]))
