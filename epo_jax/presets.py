"""Tuned settings by environment, and the two published recipes."""

from typing import Any, Literal

from epo_jax.algorithms.epo.config import Config

Recipe = Literal["default", "ppo", "torch", "paper"]

TUNED: dict[str, dict[str, Any]] = {}


def preset(env: Any, recipe: Recipe = "default") -> Config:
    return Config(env=env)
