"""Tiny environments whose right answers are known."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    start: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    first_reward: int = 1
    later_reward: int = 1
    terminate_at: int = 10**6
    max_steps_in_episode: int = 3


class Probe(environment.Environment):
    """Shows 0 at an episode's start and 1 after it. Rewards are integers, whatever the action."""

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        state = State(time=0, start=jax.random.uniform(key))
        return self.show(state), state

    def step_env(self, key, state, action, params):
        reward = jnp.where(state.time == 0, params.first_reward, params.later_reward)
        state = state.replace(time=state.time + 1)
        return self.show(state), state, reward, state.time >= params.terminate_at, {}

    def show(self, state):
        return jnp.array([state.time > 0], jnp.float32)

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))


class Timer(Probe):
    """Pays 1 a step, and ends once as many steps have passed as the action says."""

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return self.show(state), state, 1.0, state.time >= action, {}

    def show(self, state):
        return state.start[None]


class Nested(Probe):
    """Pays for naming a colour that lies deep in a Dict of a Tuple."""

    def step_env(self, key, state, action, params):
        reward = action == self.show(state)["parts"][1]
        return self.show(state), state.replace(time=state.time + 1), reward, True, {}

    def show(self, state):
        colour = (state.start * 3).astype(jnp.int32)
        return {"image": jnp.ones((2, 2), jnp.uint8), "parts": (jnp.zeros(()), colour)}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        parts = spaces.Tuple([spaces.Box(0, 1, ()), spaces.Discrete(3)])
        return spaces.Dict({"parts": parts, "image": spaces.Box(0, 255, (2, 2), jnp.uint8)})


class Aim(Probe):
    """Pays for an action near (12, -0.5), within bounds that are neither centred nor alike."""

    def __init__(self, high=(14.0, 1.0)):
        self.high = jnp.array(high)

    def step_env(self, key, state, action, params):
        reward = -jnp.square(action - jnp.array([12.0, -0.5])).sum()
        return self.show(state), state.replace(time=state.time + 1), reward, True, {}

    def action_space(self, params):
        return spaces.Box(jnp.array([4.0, -1.0]), self.high, (2,))


class Canvas(Probe):
    """A picture with a bar on it. Pays for two choices: the bar's colour, and its direction."""

    def __init__(self, side=12, shift=0):
        self.side, self.shift = side, shift

    def facts(self, state):
        code = (state.start * 6 * 49).astype(jnp.int32)
        return code % 3, code // 3 % 2, code // 6 % 7 - 3, code // 42 - 3

    def show(self, state):
        colour, upright, down, right = self.facts(state)
        rows, columns = jnp.indices((self.side, self.side)) - self.side // 2
        rows, columns = rows - down * self.shift // 3, columns - right * self.shift // 3
        along, across = jnp.where(upright, rows, columns), jnp.where(upright, columns, rows)
        bar = (abs(along) <= 1) & (across == 0)
        return (255 * bar[..., None] * (jnp.arange(3) == colour)).astype(jnp.uint8)

    def step_env(self, key, state, action, params):
        colour, upright, *_ = self.facts(state)
        reward = (action[0] == colour) & (action[1] == upright)
        return self.show(state), state.replace(time=state.time + 1), reward, True, {}

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])

    def observation_space(self, params):
        return spaces.Box(0, 255, (self.side, self.side, 3), jnp.uint8)


class Faulty(Probe):
    """Never ends. From step `terminate_at` on, it adds its reward settings to what it gives."""

    @property
    def default_params(self):
        return Params(first_reward=0.0, later_reward=0.0, max_steps_in_episode=10**6)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        late = state.time >= params.terminate_at
        observation = self.show(state) + jnp.where(late, params.first_reward, 0)
        return observation, state, action + jnp.where(late, params.later_reward, 0), False, {}
