"""Files that appear whole or not at all."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from epo_jax.store.arrays import Arrays


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has written it."""
    draft = path.with_name(f".epo_jax{''.join(path.suffixes)}.tmp")  # hosts may share the folder
    try:
        with draft.open("wb") as file:
            yield file
            sync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_npz(path: Path, arrays: Arrays) -> None:
    """Write the file, and see that it reads back."""
    # NumPy's files do not know bfloat16 and its kin, so those go as bytes, with their types apart.
    types = {name: x.dtype.name for name, x in arrays.items() if x.dtype.isbuiltin == 2}
    plain: dict[str, Any] = arrays | {"types": np.array(json.dumps(types))}
    plain |= {name: arrays[name].view(f"V{arrays[name].itemsize}") for name in types}
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **plain)
    try:
        _check(path)
    except ValueError:
        path.unlink()
        raise OSError(f"{path.name} does not read back as it was written") from None


def read_npz(path: Path) -> Arrays:
    """Or a `ValueError`, if the file is damaged."""
    _check(path)
    with np.load(path) as archive:
        arrays = dict(archive)
    types = json.loads(str(arrays.pop("types")))
    return arrays | {name: arrays[name].view(kind) for name, kind in types.items()}


def _check(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except Exception as error:  # a damaged archive can raise nearly anything
        raise ValueError(error) from error
    if damaged:
        raise ValueError(f"the checksum of {damaged} does not match")
