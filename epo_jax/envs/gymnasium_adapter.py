"""Gymnasium environments. The compiled program calls out to the host for each batch of steps."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs.declared import actions_of, observations_of
from epo_jax.envs.protocol import Transition
from epo_jax.envs.spaces import Actions, Observations
from epo_jax.settings import ConfigError, suggest

_TICKET = jax.ShapeDtypeStruct((), np.int32)
_ENDED = -1


class Host:
    """The live environments. A state on the device is a ticket for one, good for one step."""

    def __init__(self, make: Callable[..., gymnasium.Env]) -> None:
        self.make, self.sample = make, make()
        self.idle = [self.sample]
        self.live: dict[int, gymnasium.Env] = {}
        self.tickets = itertools.cycle(range(2**31))
        self.blank = jax.tree.map(np.zeros_like, self.sample.observation_space.sample())
        self.shapes = jax.eval_shape(lambda x: x, self.blank)

    def reset(self, seed: np.ndarray, needed: np.ndarray) -> tuple[Any, ...]:
        if not needed:
            return _ENDED, self.blank
        try:
            env = self.idle.pop()  # devices call at the same time, so no test comes first
        except IndexError:
            env = self.make()
        return self._keep(env), env.reset(seed=int(seed))[0]

    def step(self, ticket: np.ndarray, action: Any) -> tuple[Any, ...]:
        if ticket == _ENDED:
            return _ENDED, Transition(self.blank, 0.0, True, False)
        env = self.live.pop(int(ticket), None)
        if env is None:
            raise ValueError("A state of a Gymnasium environment can be stepped only once.")
        *outcome, _ = env.step(action)
        if outcome[2] or outcome[3]:
            outcome[0] = copy.deepcopy(outcome[0])  # another device may reset it at once
            self.idle.append(env)
            return _ENDED, Transition(*outcome)
        return self._keep(env), Transition(*outcome)

    def filmed(self) -> gymnasium.Env:
        """A new environment whose `render` returns pixels."""
        if self.sample.render_mode == "rgb_array":
            return self.make()
        if self.sample.spec is None or "rgb_array" not in self.sample.metadata["render_modes"]:
            raise ValueError("This environment was not made with render_mode='rgb_array'.")
        return gymnasium.make(self.sample.spec, render_mode="rgb_array")

    def _keep(self, env: gymnasium.Env) -> int:
        ticket = next(self.tickets)
        self.live[ticket] = env
        return ticket


class Gymnasium(struct.PyTreeNode):
    actions: Actions
    observations: Observations = struct.field(pytree_node=False)
    time_limit: int | None = struct.field(pytree_node=False)
    host: Host = struct.field(pytree_node=False)
    on_host = True

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        seed = jax.random.bits(key, dtype=jnp.uint32)
        return _call(self.host.reset, (_TICKET, self.host.shapes), seed, jnp.asarray(needed))

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, Transition]:
        reward, flag = (jax.ShapeDtypeStruct((), dtype) for dtype in (np.float32, bool))
        outcome = Transition(self.host.shapes, reward, flag, flag)
        return _call(self.host.step, (_TICKET, outcome), state, action)


def _call(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """`function` on the host. Under `jax.vmap`, one call serves the whole batch."""
    structure: Any
    specs, structure = jax.tree.flatten(shapes)

    def batched(*arguments: Any) -> Any:
        arrays, inputs = jax.tree.flatten(jax.tree.map(np.array, arguments))
        batch = arrays[0].shape  # the first argument is a scalar
        results = [np.empty(batch + spec.shape, spec.dtype) for spec in specs]
        for index in np.ndindex(batch):
            values = function(*jax.tree.unflatten(inputs, (array[index] for array in arrays)))
            for result, value in zip(results, structure.flatten_up_to(values), strict=True):
                result[index] = value
        return jax.tree.unflatten(structure, results)

    return jax.pure_callback(batched, shapes, *arguments, vmap_method="broadcast_all")


def names() -> list[str]:
    return list(gymnasium.registry)


@functools.cache  # a new host would compile everything anew
def adapt(env: Any, kwargs: Mapping[str, Any]) -> Gymnasium:
    """The adapter for an id, or for an instance, which is copied."""
    if isinstance(env, str) and env not in gymnasium.registry:  # `make` would import a module
        raise ConfigError(f"env={env!r} is not in Gymnasium. {suggest(env, names())}")
    make = functools.partial(gymnasium.make if isinstance(env, str) else copy.deepcopy, env)
    try:
        host = Host(functools.partial(make, **kwargs))
    except (TypeError, gymnasium.error.DependencyNotInstalled) as error:
        raise ConfigError(f"env={env!r} with env_kwargs={kwargs} cannot start: {error}") from error
    sample = host.sample
    with jax.ensure_compile_time_eval():
        actions = actions_of(sample.action_space)
    limit = sample.spec.max_episode_steps if sample.spec else None
    return Gymnasium(actions, observations_of(sample.observation_space, host.shapes), limit, host)
