"""Observations and actions as JSON. The bounds of actions are arrays, and are stored as those."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from epo_jax.envs.actions import Actions, Combinations, Continuous, Discrete, Mixed, MultiDiscrete
from epo_jax.envs.observations import Observations, Part


def as_tuples(stored: Any) -> Any:
    return tuple(map(as_tuples, stored)) if isinstance(stored, list) else stored


def observations_to_json(observations: Observations) -> list[Any]:
    return [jax.tree.map(_plain, list(part)) for part in observations.parts]


def observations_from_json(stored: list[Any]) -> Observations:
    return Observations(tuple(Part(*part) for part in as_tuples(stored)))


def actions_to_json(space: Actions | None) -> Any:
    fields: list[Any]
    match space:
        case None:
            return None
        case Combinations():
            fields = ["combinations", space.size, actions_to_json(space.parts)]
        case Discrete():
            fields = ["discrete", space.size, space.first]
        case MultiDiscrete():
            fields = ["choices", space.choices, space.firsts, space.shapes, _tree(space.structure)]
        case Continuous():
            fields = ["box", space.shape, space.rounded]
        case Mixed():
            boxes, discrete = (
                list(map(actions_to_json, space.boxes)),
                actions_to_json(space.discrete),
            )
            fields = ["mixed", boxes, discrete, space.is_box, _tree(space.structure)]
    return jax.tree.map(_plain, fields)


def actions_from_json(stored: Any) -> Any:
    bound: Any = np.zeros(())
    match as_tuples(stored):
        case "combinations", size, parts:
            return Combinations(size, parts=actions_from_json(parts))
        case "discrete", size, first:
            return Discrete(size, first)
        case "choices", choices, firsts, shapes, tree:
            return MultiDiscrete(choices, firsts, shapes, jax.tree.structure(_example(tree)))
        case "box", shape, rounded:
            return Continuous(bound, bound, shape, rounded)
        case "mixed", boxes, discrete, is_box, tree:
            parts = tuple(map(actions_from_json, boxes)), actions_from_json(discrete)
            return Mixed(*parts, is_box, jax.tree.structure(_example(tree)))
    return None


def _tree(structure: Any) -> Any:
    def described(node: Any) -> Any:
        if isinstance(node, Mapping):
            return ["dict", [[key, described(child)] for key, child in node.items()]]
        return ["tuple", list(map(described, node))] if isinstance(node, tuple | list) else 0

    return described(structure.unflatten([0] * structure.num_leaves))


def _example(tree: Any) -> Any:
    match tree:
        case "dict", items:
            return {key: _example(child) for key, child in items}
        case "tuple", items:
            return tuple(map(_example, items))
    return 0


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
