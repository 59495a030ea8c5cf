"""Between a tree and its arrays by name. `epo_jax.naming` gives the names."""

import hashlib
from typing import Any

import jax
import numpy as np

from epo_jax.fingerprints import is_key, raw
from epo_jax.naming import map_named, named_leaves

Arrays = dict[str, np.ndarray]


def to_arrays(tree: Any, name: str = "") -> Arrays:
    """On the host."""
    return {name: np.asarray(raw(x)) for name, x in named_leaves(tree, name).items()}


def from_arrays(arrays: Arrays, like: Any, name: str = "") -> Any:
    """The tree with the structure of `like`. A foreign part that does not fit stays arrays."""

    def find(name: str, example: Any) -> Any:
        if name not in arrays:
            raise ValueError(f"The checkpoint has no {name}. Is this the run's environment?")
        array: Any = arrays[name]
        return jax.random.wrap_key_data(array) if is_key(example) else array

    def fitting(name: str, part: Any) -> Any:
        stored = {path for path in arrays if f"{path}/".startswith(f"{name}/")}
        if stored == named_leaves(part, name).keys():
            return part
        return arrays[name] if name in arrays else under(arrays, f"{name}/")

    return map_named(find, like, name, on_foreign=fitting)


def under(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: x for name, x in arrays.items()}


def digest(arrays: Arrays) -> str:
    hashed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()
