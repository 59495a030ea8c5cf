"""The metrics of all checkpoints in one file of binary rows, to which a save only adds."""

import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from epo_jax.store import files, tables
from epo_jax.store.tables import Table

NAME = "metrics.bin"


class Extent(NamedTuple):
    """The part of the log that belongs to a checkpoint."""

    rows: int = 0
    crc: int = 0


def rewrite(folder: Path, metrics: Table) -> Extent:
    rows = _packed(metrics)
    with files.replacing(folder / NAME) as file:
        file.write(rows.data)
    return Extent(len(rows), zlib.crc32(rows.data))


def extend(folder: Path, extent: Extent, metrics: Table) -> Extent:
    """Write these rows after `extent`, over any that a failed save has left."""
    if not extent.rows:
        return rewrite(folder, metrics)
    rows = _packed(metrics)
    with (folder / NAME).open("r+b") as file:
        file.seek(extent.rows * rows.itemsize)
        file.write(rows.data)
        files.sync(file)
    return Extent(extent.rows + len(rows), zlib.crc32(rows.data, extent.crc))


def read(folder: Path, extent: Extent, last: Table, spare: Path) -> Table:
    """`last` is the final row, which gives the columns. `spare` has the same rows as text."""
    path, layout = folder / NAME, _packed(last).dtype
    rows = np.fromfile(path, layout, count=extent.rows) if path.is_file() else _packed({})
    if (len(rows), zlib.crc32(rows.data)) == extent:
        return {name: rows[name].copy() for name in last}
    message = f"{path} is damaged, so the metrics come from {spare}. What that lacks is NaN or 0."
    warnings.warn(message, stacklevel=2)
    return _from_text(spare, extent.rows, last)


def _from_text(path: Path, count: int, last: Table) -> Table:
    metrics = {
        name: np.full((count, *x.shape[1:]), np.nan if x.dtype.kind == "f" else 0, x.dtype)
        for name, x in last.items()
    }
    try:
        text = tables.read_csv(path)
    except (OSError, ValueError):
        text = {}
    for name, column in tables.columns(metrics).items():
        found = text.get(name, column)[:count]
        column[: len(found)] = found
    for name, rows in metrics.items():
        rows[-1] = last[name][0]
    return metrics


def _packed(metrics: Table) -> np.ndarray:
    """A record for each row, with the metrics in order of name, little-endian."""
    layout = [(name, x.dtype.newbyteorder("<"), x.shape[1:]) for name, x in sorted(metrics.items())]
    rows = np.empty(len(metrics.get("steps", ())), layout or np.uint8)
    for name, column in metrics.items():
        rows[name] = column
    return rows
