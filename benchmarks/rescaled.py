"""A gymnax environment with its rewards multiplied and its observations shifted."""

from typing import Any

import gymnax
from flax import struct
from gymnax.wrappers.purerl import GymnaxWrapper


@struct.dataclass
class Params:
    inner: Any
    reward_scale: float = 1.0
    observation_shift: float = 0.0


class Rescaled(GymnaxWrapper):
    def __init__(self, name: str) -> None:
        super().__init__(gymnax.make(name)[0])

    @property
    def default_params(self) -> Params:
        return Params(self._env.default_params)

    def reset(self, key, params):
        observation, state = self._env.reset(key, params.inner)
        return observation + params.observation_shift, state

    def step(self, key, state, action, params):
        observation, state, reward, *ends, info = self._env.step(key, state, action, params.inner)
        shift = params.observation_shift
        info = info | {"final_observation": info["final_observation"] + shift}
        return observation + shift, state, reward * params.reward_scale, *ends, info

    def action_space(self, params):
        return self._env.action_space(params.inner)

    def observation_space(self, params):
        return self._env.observation_space(params.inner)
