"""What a run's environment and its user's functions compute, for noticing when that changes.

Each is known by its traced program, which shows any edit but also changes with the libraries,
and by some of its outputs, which serve after an upgrade. So the inputs that give those outputs are
part of the folder's format.
"""

import functools
import hashlib
import importlib.metadata
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from epo_jax.algorithms import METHODS
from epo_jax.algorithms.common import BasePlan, make_optimizer
from epo_jax.data.rollout import where
from epo_jax.envs import Environment
from epo_jax.envs.protocol import one_step
from epo_jax.fingerprints import digest
from epo_jax.store.stored_config import differences, to_json

Fingerprints = dict[str, dict[str, Any]]


def with_digests(plan: BasePlan) -> BasePlan:
    """The plan as a key for compiled programs that changes when a function's results do."""
    return plan.replace(code=tuple(digest(call) for call in _calls(plan).values()))


def fingerprints(plan: BasePlan, is_id: bool) -> Fingerprints:
    found: Fingerprints = {}
    for (name, call), program in zip(_calls(plan).items(), plan.code, strict=True):
        outputs = _summary(jax.jit(call)())
        found[name] = {"program": program, "tools": _tools(_optimizer_steps), "outputs": outputs}
    env = plan.env
    found["env"] = {"settings": to_json(env.description() | {"time limit": _limit(env)})}
    if env.on_host:
        with env.session():
            first, second = (_summary(_play(env)) for _ in range(2))
        if first == second:  # or it does not follow its seed
            found["env"]["outputs"] = first
    elif not is_id or env.snapshot.digest:  # type: ignore[attr-defined]
        program, tools = digest(one_step, env), _tools(type(env), one_step, type(env.actions))
        found["env"] |= {"program": program, "tools": tools, "outputs": _summary(_play(env))}
    return found


def changes(stored: Fingerprints, current: Fingerprints) -> Iterator[str]:
    """Words for each part that computes something else than it did."""
    for name in sorted(stored.keys() & current.keys()):
        old, new = stored[name], current[name]
        settings = [
            f"{name}'s {setting} is {was} there, not {now}"
            for setting, was, now in differences(old.get("settings"), new.get("settings"))
            if setting in old["settings"] and setting in new["settings"]
        ]
        if "program" in old and old["tools"] == new.get("tools"):
            same = old["program"] == new["program"]
        else:
            same = _alike(old.get("outputs"), new.get("outputs"))
        yield from settings or ([] if same else [f"{name} computed something else there"])


def _calls(plan: BasePlan) -> dict[str, Callable[[], Any]]:
    """Each of the user's functions, bound to inputs that are always the same."""
    calls = METHODS[type(plan.config)].user_calls(plan)
    if plan.config.optimizer is not None:
        one_device = plan.replace(devices=1, code=())
        state = jax.eval_shape(METHODS[type(plan.config)].init, one_device, np.zeros(2, np.uint32))
        calls["optimizer"] = lambda: _optimizer_steps(plan.config, state.policy.params["actor"])
    return calls


def _optimizer_steps(config: Any, shapes: Any) -> Any:
    optimizer = make_optimizer(config.optimizer, 0.01, 0.0)
    start = jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size * 1.0)).reshape(x.shape), shapes)

    def step(carry: Any, size: jax.Array) -> Any:
        weights, state = carry
        gradient = jax.tree.map(lambda x: size * jnp.sin(size * x), weights)
        change, state = optimizer.update(gradient, state, weights)
        return (optax.apply_updates(weights, change), state), change

    return jax.lax.scan(step, (start, optimizer.init(start)), jnp.array([1.0, 0.1, 3.0]))[1]


@jax.jit
def _play(env: Environment) -> Any:
    """Observations, rewards and endings of a few short episodes with random actions."""

    def step(carry: Any, key: jax.Array) -> Any:
        state, over = carry
        state, outcome = env.step(key, state, env.actions.to_env(env.actions.sample(key)))
        ended = outcome.terminated | outcome.truncated
        seen = env.observations.features(outcome.observation), outcome.reward, ended
        return (state, over | ended), where(over, jax.tree.map(jnp.zeros_like, seen), seen)

    def episode(key: jax.Array) -> Any:
        state, observation = env.reset(key)
        (state, over), first = step((state, jnp.array(False)), key)  # types may change here
        rest = jax.lax.scan(step, (state, over), jax.random.split(key, 15))[1]
        return env.observations.features(observation), first, rest

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), 8))


def _summary(outputs: Any) -> list[float]:
    """Two sums for each array, which rounding hardly moves."""
    sums = []
    for array in jax.tree.leaves(outputs):
        numbers = np.nan_to_num(np.asarray(array, float).ravel(), posinf=0, neginf=0)
        weights = 2 + np.cos(np.arange(len(numbers)))
        sums += [float(np.maximum(sign * numbers, 0) @ weights) for sign in (1, -1)]
    return sums


def _alike(old: list[float] | None, new: list[float] | None) -> bool:
    if old is None or new is None:
        return True
    return len(old) == len(new) and np.allclose(old, new, rtol=1e-3, atol=1e-6)


def _limit(env: Environment) -> int | None:
    """A gymnax environment's is among its params, which are compared anyway."""
    return None if hasattr(env, "params") else env.time_limit


def _tools(*code: Any) -> str:
    """A hash of all besides the user's code that shapes its program."""
    sources = map(inspect.getsource, (*code, sys.modules[digest.__module__]))
    return hashlib.sha256(str([_installed(), *sources]).encode()).hexdigest()[:16]


@functools.cache
def _installed() -> list[str]:
    """Every package, since the user's code may call any."""
    return sorted({f"{found.name} {found.version}" for found in importlib.metadata.distributions()})
