"""The names under which arrays are stored.

Each field of a state declares its own, so that renaming an attribute cannot break a stored run.
Inside containers that are not ours, such as flax's parameters, keys and indices are the names.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

Visitor = Callable[[str, Any], Any]


def stored(name: str, *, foreign: bool = False, **options: Any) -> Any:
    """A field whose arrays are stored under `name`. With "" they go directly under its owner's.

    It is `foreign` if code outside the package decides which arrays it has.
    """
    return struct.field(metadata={"stored": name, "foreign": foreign}, **options)


def static(**options: Any) -> Any:
    """A field that is compiled in, and not stored."""
    return struct.field(pytree_node=False, **options)


def map_named(
    function: Visitor, tree: Any, name: str = "", on_foreign: Visitor = lambda name, tree: tree
) -> Any:
    """`jax.tree.map` of `function(name, leaf)`. Each foreign field passes `on_foreign` first."""

    def visit(path: tuple[Any, ...], node: Any) -> Any:
        here = _joined(name, jax.tree_util.keystr(path, simple=True, separator="/"))
        changes = {}
        for field in _stored_fields(node):
            below, value = _joined(here, field.metadata["stored"]), getattr(node, field.name)
            if field.metadata["foreign"]:
                value = on_foreign(below, value)
            changes[field.name] = map_named(function, value, below, on_foreign)
        return dataclasses.replace(node, **changes) if changes else function(here, node)

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda node: bool(_stored_fields(node)))


def named_leaves(tree: Any, name: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    map_named(leaves.setdefault, tree, name)
    if len(leaves) != len(jax.tree.leaves(tree)):
        raise ValueError("Two arrays would be stored under one name. Keys without '/' would work.")
    return leaves


def changed_shape(before: Any, after: Any, name: str = "") -> str | None:
    """Words for the first way in which two trees differ, other than in their values and types."""
    old, new = (named_leaves(tree, name) for tree in (before, after))
    for part in old | new:
        was, now = (f"shape {np.shape(x[part])}" if part in x else "nothing" for x in (old, new))
        if was != now:
            return f"{part} goes from {was} to {now}"
    if len({jax.tree.structure(tree) for tree in (before, after)}) > 1:
        return f"{name or 'it'} comes back in other containers"
    return None


def _stored_fields(node: Any) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return [field for field in fields if "stored" in field.metadata]


def _joined(*names: str) -> str:
    return "/".join(filter(None, names))
