"""The settings that choose an environment."""

from collections.abc import Hashable, Mapping
from typing import Annotated, Any

import jax
import numpy as np

from epo_jax.envs import gymnax_adapter
from epo_jax.envs.protocol import Environment
from epo_jax.settings import TRACED, ConfigError, Settings


class Kwargs(dict[str, Any]):
    """Keyword arguments that hash and compare by content, arrays too, so as to key a cache."""

    def _content(self) -> Hashable:
        leaves, structure = jax.tree.flatten(dict(self))
        return structure, tuple(map(_leaf_content, leaves))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._content())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and self._content() == Kwargs(other)._content()


def _leaf_content(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array | np.ndarray):
        return leaf.shape, leaf.dtype, np.asarray(leaf).tobytes()
    return leaf if isinstance(leaf, Hashable) else id(leaf)


class EnvSettings(Settings):
    env: Any
    """A gymnax id, such as "CartPole-v1", or an environment instance."""
    env_kwargs: Mapping[str, Any] | None = None
    """Arguments for the constructor of the environment that the id names."""
    env_params: Annotated[Any, TRACED] = None
    """The environment's `EnvParams`, or a dict of the fields to change in its defaults."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.env_kwargs, Mapping | None):
            raise ConfigError(f"env_kwargs={self.env_kwargs!r} must be a dict, such as {{}}.")
        if self.env_kwargs is not None:
            object.__setattr__(self, "env_kwargs", Kwargs(self.env_kwargs))

    def make_env(self) -> Environment:
        return gymnax_adapter.adapt(self.env, self.env_kwargs or Kwargs(), self.env_params)
