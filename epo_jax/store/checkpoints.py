"""States on disk: one file for each saved generation.

It holds a SHA-256, then the named arrays in flax's msgpack format.
"""

import hashlib
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from zstandard import ZstdError

from epo_jax.fingerprints import is_key, raw
from epo_jax.store import format_1

Arrays = dict[str, np.ndarray]

KEPT = 3
_SUFFIX = ".msgpack"


def to_arrays(tree: Any) -> Arrays:
    """A tree's arrays by path, on the host."""
    return {_name(path): np.asarray(raw(x)) for path, x in jax.tree.leaves_with_path(tree)}


def from_arrays(arrays: Arrays, like: Any) -> Any:
    """The tree with the structure of `like`."""

    def find(path: tuple[Any, ...], example: Any) -> Any:
        if _name(path) not in arrays:
            raise ValueError(f"The checkpoint has no {_name(path)}. Is this the run's environment?")
        array: Any = arrays[_name(path)]
        return jax.random.wrap_key_data(array) if is_key(example) else array

    return jax.tree.map_with_path(find, like)


def names(tree: Any) -> set[str]:
    """Those that `to_arrays` would give, for a tree that need hold only shapes."""
    return {_name(path) for path, _ in jax.tree.leaves_with_path(tree)}


def under(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def digest(arrays: Arrays) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()


def generations(folder: Path) -> list[int]:
    """Those that have a checkpoint, from the oldest."""
    return [generation for generation, _ in _listed(folder)]


def save(folder: Path, generation: int, arrays: Arrays) -> None:
    """Write a checkpoint and read it back, and only then drop the oldest."""
    folder.mkdir(exist_ok=True)
    packed = serialization.msgpack_serialize(arrays)
    checksum, path = hashlib.sha256(packed).digest(), folder / f"{generation}{_SUFFIX}"
    write_whole(path, [checksum, packed])
    with path.open("rb") as file:
        intact = file.read(32) == checksum == hashlib.file_digest(file, "sha256").digest()
    if not intact:
        path.unlink()
        raise OSError(f"{path.name} does not read back as it was written")
    for _, old in _listed(folder)[:-KEPT]:
        shutil.rmtree(old) if old.is_dir() else old.unlink()


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a file that appears whole or not at all."""
    draft = path.with_name(".epo_jax.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def restore(folder: Path) -> tuple[int, Arrays] | None:
    """The newest checkpoint that is intact, or None if none was ever written."""
    newest_first = _listed(folder)[::-1]
    for generation, path in newest_first:
        try:
            arrays = _read(path)
        except (OSError, ValueError, ZstdError) as error:
            message = f"The checkpoint {path} is damaged ({error})."
            warnings.warn(f"{message} Falling back to the one before.", stacklevel=2)
        else:
            return generation, format_1.migrate(arrays) if path.is_dir() else arrays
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


def _listed(folder: Path) -> list[tuple[int, Path]]:
    named = ((path.name.removesuffix(_SUFFIX), path) for path in folder.glob("*"))
    return sorted((int(name), path) for name, path in named if name.isdecimal())


def _read(path: Path) -> Arrays:
    sealed = memoryview(format_1.sealed_bytes(path) if path.is_dir() else path.read_bytes())
    if hashlib.sha256(sealed[32:]).digest() != sealed[:32]:
        raise ValueError("its checksum does not match")
    return jax.tree.map(np.array, serialization.msgpack_restore(sealed[32:]))  # type: ignore[arg-type]


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
