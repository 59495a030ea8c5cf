"""Environments that are made from other environments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.envs.declared import actions_of
from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.fingerprints import is_key


class Wrapper:
    """It has the spaces and the time limit of what it wraps."""

    def __init__(self, env: Environment) -> None:
        self.env = env

    @property
    def action_space(self) -> Any:
        return self.env.action_space

    @property
    def observation_space(self) -> Any:
        return getattr(self.env, "observation_space", None)

    @property
    def time_limit(self) -> Any:
        return getattr(self.env, "time_limit", None)


class TimeLimit(Wrapper):
    """Counts the steps, and truncates an episode at `time_limit`."""

    def reset(self, key: Array) -> tuple[Any, Any]:
        state, observation = self.env.reset(key)
        return (state, jnp.zeros((), jnp.int32)), observation

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        inner, step = self.env.step(key, state[0], action)
        time = state[1] + 1
        if self.time_limit is not None:
            step = step._replace(truncated=jnp.logical_or(step.truncated, time >= self.time_limit))
        return (inner, time), step


class SteadyTypes(Wrapper):
    """Lets a state start as 0 and go on with fractions: compiled loops need one type for both."""

    def reset(self, key: Array) -> tuple[Any, Any]:
        state, observation = self.env.reset(key)
        with jax.ensure_compile_time_eval():
            actions = actions_of(self.action_space)

        def next_state(state: Any) -> Any:
            return self.env.step(key, state, actions.to_env(actions.sample(key)))[0]

        def widen(x: Any, later: Any) -> Any:
            return x if is_key(x) else jnp.asarray(x).astype(jnp.result_type(x, later))

        # A wider type can take several steps to pass from one array to the next.
        while True:
            wider = jax.tree.map(widen, state, jax.eval_shape(next_state, state))
            if _types(wider) == _types(state):
                return wider, observation
            state = wider

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        after, step = self.env.step(key, state, action)
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, state), step


def _types(tree: Any) -> list[Any]:
    return [jax.typeof(x).dtype for x in jax.tree.leaves(tree)]
