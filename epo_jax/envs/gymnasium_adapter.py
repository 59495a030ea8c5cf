"""Gymnasium environments. The compiled program calls out to the host for each batch of steps."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs import gymnasium_copies
from epo_jax.envs.declared import actions_of, observations_of
from epo_jax.envs.gymnasium_host import ClosedError, Host
from epo_jax.envs.protocol import TimeStep
from epo_jax.envs.spaces import Actions, Observations
from epo_jax.settings import ConfigError, is_tracer, suggest

_TICKET = jax.ShapeDtypeStruct((), np.int32)
_hosts: dict[tuple[Any, ...], Host] = {}  # a new host would compile everything anew


class Gymnasium(struct.PyTreeNode):
    actions: Actions
    observations: Observations = struct.field(pytree_node=False)
    time_limit: int | None = struct.field(pytree_node=False)
    host: Host = struct.field(pytree_node=False)
    on_host = True
    traced = False

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        seed = jax.random.bits(key, dtype=jnp.uint32)
        return self._call(self.host.reset, _shapes(self.host.blank), seed, jnp.asarray(needed))

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        reward, flag = (jax.ShapeDtypeStruct((), dtype) for dtype in (np.float32, bool))
        outcome = TimeStep(_shapes(self.host.blank), reward, flag, flag)
        return self._call(self.host.step, outcome, state, action)

    def current(self) -> "Gymnasium":
        _check_source(self.host.make)
        self.host.close_idle()
        return self

    def session(self) -> contextlib.AbstractContextManager[None]:
        return self.host.session()

    def close(self, states: Any, after: Array) -> None:
        def close(tickets: np.ndarray | None, _: np.ndarray) -> None:
            self.host.release(() if tickets is None else tickets)
            self.host.close_idle()

        jax.debug.callback(close, states, after)

    def typed(self, action: Any) -> Any:
        return action if is_tracer(action) else self.host.typed(action)

    def description(self) -> dict[str, Any]:
        """The spec's arguments, and the public numbers that an episode leaves as they are."""

        def once() -> dict[str, Any]:
            with contextlib.closing(self.host.make()) as env:
                before = gymnasium_copies.public_numbers(env.unwrapped)
                gymnasium_copies.play(env)
                after = gymnasium_copies.public_numbers(env.unwrapped)
                found = dict(env.spec.kwargs) if env.spec else {}
            found.pop("render_mode", None)
            return found | dict(before.items() & after.items())

        first, second = once(), once()  # a clock differs between them, and is no setting
        return {name: value for name, value in first.items() if str(value) == str(second.get(name))}

    def _call(self, function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
        """`function` on the host. Under `jax.vmap`, one call serves the whole batch."""
        structure: Any
        specs, structure = jax.tree.flatten((_TICKET, shapes))

        def batched(*arguments: Any) -> Any:
            arrays, inputs = jax.tree.flatten(jax.tree.map(np.array, arguments))
            batch = arrays[0].shape  # the first argument is a scalar
            results = [np.empty(batch + spec.shape, spec.dtype) for spec in specs]
            try:
                for index in np.ndindex(batch):
                    values = function(*jax.tree.unflatten(inputs, (x[index] for x in arrays)))
                    for result, value in zip(results, structure.flatten_up_to(values), strict=True):
                        result[index] = value
            except Exception as error:
                self.host.error = None if isinstance(error, ClosedError) else error
                raise
            return jax.tree.unflatten(structure, results)

        return jax.pure_callback(
            batched, (_TICKET, shapes), *arguments, vmap_method="broadcast_all"
        )


def names() -> list[str]:
    return list(gymnasium.registry)


def adapt(env: Any, kwargs: Mapping[str, Any], one_hot_all: bool) -> Gymnasium:
    """The adapter for an id, a factory, or an instance, which is copied whenever one is needed."""
    if isinstance(env, str) and env not in gymnasium.registry:  # `make` would import a module
        raise ConfigError(f"env={env!r} is not in Gymnasium. {suggest(env, names())}")
    if isinstance(env, gymnasium.Env):
        make = functools.partial(copy.deepcopy, env)
    elif isinstance(env, str):
        make = functools.partial(gymnasium.make, env, **kwargs)
    else:
        make = functools.partial(env, **kwargs)
    _check_source(make)
    try:
        sample = make()
    except (TypeError, gymnasium.error.DependencyNotInstalled) as error:
        raise ConfigError(f"env={env!r} with env_kwargs={kwargs} cannot start: {error}") from error
    if not isinstance(sample, gymnasium.Env):
        raise ConfigError(
            f"env={env!r} must return a Gymnasium environment, not {sample!r}. For other "
            "libraries, an instance would work."
        )
    if callable(env):
        _check_factory(env, sample, make())
    with contextlib.closing(sample), jax.ensure_compile_time_eval():
        actions = actions_of(sample.action_space)
        spaces = sample.observation_space, sample.action_space
        blank, action = (jax.tree.map(np.zeros_like, copy.deepcopy(x).sample()) for x in spaces)
        observations = observations_of(spaces[0], _shapes(blank), one_hot_all)
        limit = sample.spec.max_episode_steps if sample.spec else None
    known_as = env if isinstance(env, str) else id(env), kwargs, repr(spaces)
    host = _hosts.setdefault(known_as, Host(make, blank, action))
    host.close_idle()  # they are from before any edit
    return Gymnasium(actions, observations, limit, host)


def _check_source(make: Any) -> None:
    if make.func is copy.deepcopy:
        gymnasium_copies.check_copies(*make.args)


def _check_factory(factory: Any, first: gymnasium.Env, second: gymnasium.Env) -> None:
    if first.unwrapped is second.unwrapped:
        raise ConfigError(
            f"env={factory!r} returns the same environment each time. A new one would work."
        )
    second.close()


def _shapes(tree: Any) -> Any:
    return jax.eval_shape(lambda x: x, tree)
