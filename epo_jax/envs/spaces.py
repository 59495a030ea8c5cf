"""Between an environment's observations and actions, and the arrays that networks use."""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class Part(NamedTuple):
    """One array of an observation."""

    path: tuple[Any, ...]  # the keys and indices that lead to it
    shape: tuple[int, ...]
    categories: int | None = None  # for a discrete part, which becomes one-hot

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (self.categories or 1)


@dataclasses.dataclass(frozen=True)
class Observations:
    parts: tuple[Part, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def arrays(self, observation: Any) -> list[Any]:
        """The observation's parts, in order."""
        return [functools.reduce(operator.getitem, part.path, observation) for part in self.parts]

    def flatten(self, arrays: list[Array]) -> Array:
        """One float32 vector from `arrays`, under whatever batch axes they have."""
        columns = []
        for part, array in zip(self.parts, arrays, strict=True):
            array = jnp.asarray(array)
            batch = array.shape[: array.ndim - len(part.shape)]
            if array.shape != batch + part.shape:
                where = "".join(f"[{key!r}]" for key in part.path)
                raise ValueError(
                    f"obs{where} has shape {array.shape}, but must end in {part.shape}."
                )
            if part.categories:
                array = jax.nn.one_hot(array, part.categories)
            columns.append(array.reshape(*batch, part.size).astype(jnp.float32))
        return jnp.concatenate(columns, axis=-1)

    def features(self, observation: Any) -> Array:
        return self.flatten(self.arrays(observation))


class Discrete(struct.PyTreeNode):
    size: int = struct.field(pytree_node=False)

    def to_env(self, action: Array) -> Array:
        return action.astype(jnp.int32)


class Continuous(struct.PyTreeNode):
    low: Array
    high: Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounded(self) -> Array:
        # Some environments write the largest float where they mean infinity.
        return (self.low > -1e30) & (self.high < 1e30)

    def to_env(self, action: Array) -> Array:
        """Stretch [−1, 1] over the bounds where there are two, and clip to whichever there are."""
        action = action.reshape(action.shape[:-1] + self.shape)
        low, high = jnp.where(self.bounded, self.low, -1), jnp.where(self.bounded, self.high, 1)
        return jnp.clip((high + low) / 2 + action * (high - low) / 2, self.low, self.high)


Actions = Discrete | Continuous
