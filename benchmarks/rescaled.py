"""A gymnax environment with its rewards multiplied, its observations shifted, and glitches."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.wrappers.purerl import GymnaxWrapper


@struct.dataclass
class Params:
    inner: Any
    reward_scale: float = 1.0
    observation_shift: float = 0.0
    reward_glitch: float = 0.0
    observation_glitch: float = 0.0
    glitch_rate: float = 1e-5  # in each step


class Rescaled(GymnaxWrapper):
    def __init__(self, name: str, **kwargs) -> None:
        super().__init__(gymnax.make(name, **kwargs)[0])

    @property
    def default_params(self) -> Params:
        return Params(self._env.default_params)

    def reset(self, key, params):
        observation, state = self._env.reset(key, params.inner)
        return observation + params.observation_shift, state

    def step(self, key, state, action, params):
        observation, state, reward, *ends, info = self._env.step(key, state, action, params.inner)
        glitch = jax.random.uniform(jax.random.fold_in(key, 7)) < params.glitch_rate
        shift = params.observation_shift + jnp.where(glitch, params.observation_glitch, 0.0)
        reward = reward * params.reward_scale + jnp.where(glitch, params.reward_glitch, 0.0)
        info = info | {"final_observation": info["final_observation"] + shift}
        return observation + shift, state, reward, *ends, info

    def action_space(self, params):
        return self._env.action_space(params.inner)

    def observation_space(self, params):
        return self._env.observation_space(params.inner)
