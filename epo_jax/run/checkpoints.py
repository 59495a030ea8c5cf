"""States on disk: an orbax checkpoint for each saved generation.

Each holds one array of bytes: a SHA-256, then the named arrays in flax's msgpack format. Orbax
takes milliseconds for every array, and leaves the others' tasks running when one fails.
"""

import hashlib
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

Arrays = dict[str, np.ndarray]

KEPT = 3


def to_arrays(tree: Any) -> Arrays:
    """A tree's arrays by path, on the host."""
    return {
        _name(path): np.array(jax.random.key_data(x) if _is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
    }


def from_arrays(arrays: Arrays, like: Any) -> Any:
    """The tree with the structure of `like`."""

    def find(path: tuple[Any, ...], example: Any) -> Any:
        if _name(path) not in arrays:
            raise ValueError(f"The checkpoint has no {_name(path)}. Is this the run's environment?")
        array: Any = arrays[_name(path)]
        return jax.random.wrap_key_data(array) if _is_key(example) else array

    return jax.tree.map_with_path(find, like)


def digest(arrays: Arrays) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()


def generations(folder: Path) -> list[int]:
    """Those that have a checkpoint, from the oldest."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def save(folder: Path, generation: int, arrays: Arrays) -> None:
    """Write a checkpoint, which appears whole or not at all, and only then drop the oldest."""
    for unfinished in folder.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(unfinished)
    packed = serialization.msgpack_serialize(arrays)
    sealed = np.frombuffer(hashlib.sha256(packed).digest() + packed, np.uint8)
    _checkpointer().save(folder / str(generation), {"run": sealed})
    for old in generations(folder)[:-KEPT]:
        shutil.rmtree(folder / str(old))


def restore(folder: Path) -> tuple[int, Arrays] | None:
    """The newest checkpoint that is intact, or None if none was ever written."""
    newest_first = generations(folder)[::-1]
    for generation in newest_first:
        try:
            return generation, _read(folder / str(generation))
        except Exception as error:  # orbax and tensorstore raise many kinds
            message = f"The checkpoint {folder / str(generation)} is damaged ({brief(error)})."
            warnings.warn(f"{message} Falling back to the one before.", stacklevel=2)
    if newest_first:
        raise OSError(
            f"Every checkpoint in {folder} is damaged. Use another run_dir to start over."
        )
    return None


def set_aside(folder: Path, after: int) -> None:
    """Rename the damaged checkpoints past a generation, so that their places can be written."""
    for generation in generations(folder):
        if generation > after:
            earlier = len(list(folder.glob(f"{generation}.damaged*")))
            (folder / str(generation)).rename(folder / f"{generation}.damaged{earlier or ''}")


def brief(error: Exception) -> str:
    """An error's first line, without tensorstore's list of source locations."""
    return (str(error) or type(error).__name__).splitlines()[0].split(" [source locations")[0][:300]


def _read(path: Path) -> Arrays:
    sealed = np.asarray(_checkpointer().restore(path)["run"]).tobytes()
    if hashlib.sha256(sealed[32:]).digest() != sealed[:32]:
        raise ValueError("its checksum does not match")
    return jax.tree.map(np.array, serialization.msgpack_restore(sealed[32:]))


def _checkpointer() -> Any:
    import orbax.checkpoint as orbax  # here, since runs without a folder need not wait for it

    logging.getLogger("absl").addFilter(_is_news)
    # This process works alone, and must not wait for other hosts.
    index = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    # Its OCDBT layout silently loses the data if the path has brackets in it.
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that it found no OCDBT files, though told to write none."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
