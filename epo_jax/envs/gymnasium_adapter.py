"""Gymnasium environments. The compiled program calls out to the host for each batch of steps."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs import gymnasium_copies
from epo_jax.envs.declared import actions_of
from epo_jax.envs.gymnasium_host import ClosedError, Host
from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.envs.task import Task
from epo_jax.settings import ConfigError, is_tracer, suggest

_TICKET = jax.ShapeDtypeStruct((), np.int32)
_hosts: dict[tuple[Any, ...], Host] = {}  # a new host would compile everything anew


class Gymnasium:
    """It counts its own steps, so `time_limit` only says how long an episode may last."""

    def __init__(self, host: Host, sample: gymnasium.Env) -> None:
        self.host = host
        self.observation_space, self.action_space = sample.observation_space, sample.action_space
        self.time_limit = sample.spec.max_episode_steps if sample.spec else None

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Any]:
        seed = jax.random.bits(key, dtype=jnp.uint32)
        return self._call(self.host.reset, _shapes(self.host.blank), seed, jnp.asarray(needed))

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        reward, flag = (jax.ShapeDtypeStruct((), dtype) for dtype in (np.float32, bool))
        outcome = TimeStep(_shapes(self.host.blank), reward, flag, flag)
        return self._call(self.host.step, outcome, state, action)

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


class HostTask(Task):
    """A task whose episodes are live objects on the host, which must be started and closed."""

    @property
    def host(self) -> Host:
        return self.snapshot.instance.host

    @property
    def on_host(self) -> bool:
        return True

    def reset(self, key: Array, needed: ArrayLike = True) -> tuple[Any, Array]:
        state, observation = self.snapshot.instance.reset(key, needed)
        return state, self.observations.features(observation)

    def current(self) -> Self:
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
        return super().description() | gymnasium_copies.settings(self.host.make)


def names() -> list[str]:
    return list(gymnasium.registry)


def adapt(env: Any, kwargs: Mapping[str, Any], one_hot_all: bool) -> Task:
    """For an id, a factory, or an instance, which is copied whenever one is needed."""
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
            "libraries, and for an Environment of your own, an instance would work."
        )
    if callable(env):
        _check_factory(env, sample, make())
    with contextlib.closing(sample):
        with jax.ensure_compile_time_eval():
            actions_of(sample.action_space)  # which refuses those that could not be sampled below
        spaces = sample.observation_space, sample.action_space
        blank, action = (jax.tree.map(np.zeros_like, copy.deepcopy(x).sample()) for x in spaces)
        known_as = env if isinstance(env, str) else id(env), kwargs, repr(spaces)
        adapted = Gymnasium(_hosts.setdefault(known_as, Host(make, blank, action)), sample)
    adapted.host.close_idle()  # they are from before any edit
    task = HostTask.of(_as_it_is, adapted, None, one_hot_all=one_hot_all, editable=False)
    identity = adapted.host, adapted.time_limit  # so that the next call compiles nothing
    return task.replace(snapshot=dataclasses.replace(task.snapshot, identity=identity))


def _as_it_is(env: Gymnasium, params: None) -> Environment:
    return env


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
