"""What a run's environment and its user's functions compute, for noticing when that changes.

Each is known by its traced program, which shows any edit but also changes with the libraries,
and by some of its outputs, which serve after an upgrade. So the inputs that give those outputs are
part of the folder's format.
"""

import functools
import hashlib
import importlib.metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from epo_jax.algorithms.optimizers import make_optimizer
from epo_jax.algorithms.trainer import Calls, Trainer
from epo_jax.envs import Task
from epo_jax.fingerprints import digest, raw
from epo_jax.ops.trees import where
from epo_jax.store.identity import Fingerprints
from epo_jax.store.stored_config import to_json


def with_digests(trainer: Trainer) -> Trainer:
    """The trainer as a key for compiled programs that changes when a function's results do."""
    digests = {name: digest(call) for name, call in _calls(trainer).items()}
    return trainer.replace(code=tuple(digests.items()))


def fingerprints(trainer: Trainer, is_id: bool) -> Fingerprints:
    found: Fingerprints = {}
    for name, call in _calls(trainer).items():
        outputs, program = _summary(jax.jit(call)()), dict(trainer.code)[name]
        found[name] = {"program": program, "tools": _tools(), "outputs": outputs}
    env = trainer.env
    found["env"] = {"settings": to_json(env.description())}
    if env.on_host:
        with env.session():
            first, second = (_summary(_play(env)) for _ in range(2))
        if first == second:  # or it does not follow its seed
            found["env"]["outputs"] = first
    elif not is_id or env.snapshot.digest:
        outputs = _summary(_play(env))
        found["env"] |= {"program": env.snapshot.digest, "tools": _tools(), "outputs": outputs}
    return found


def _calls(trainer: Trainer) -> Calls:
    """Each of the user's functions, bound to inputs that are always the same."""
    calls, config = trainer.user_calls(), trainer.config
    if config.optimizer is not None:
        one_device = trainer.replace(devices=1, code=())  # as an argument, so its trace is kept
        state = jax.eval_shape(type(trainer).init, one_device, np.zeros(2, np.uint32))
        shapes = state.policy.params.get("actor", state.policy.params)
        calls["optimizer"] = lambda: _optimizer_steps(config, shapes)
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
def _play(env: Task) -> Any:
    """Observations, rewards and endings of a few short episodes with random actions."""

    def step(carry: Any, key: jax.Array) -> Any:
        state, over = carry
        state, outcome = env.step(key, state, env.actions.sample(key))
        ended = outcome.terminated | outcome.truncated
        seen = outcome.observation, outcome.reward, ended
        return (state, over | ended), where(over, jax.tree.map(jnp.zeros_like, seen), seen)

    def episode(key: jax.Array) -> Any:
        state, observation = env.reset(key)
        (state, over), first = step((state, jnp.array(False)), key)  # types may change here
        rest = jax.lax.scan(step, (state, over), jax.random.split(key, 15))[1]
        return observation, first, rest

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), 8))


def _summary(outputs: Any) -> list[float]:
    """Two sums for each array, which rounding hardly moves."""
    sums = []
    for array in jax.tree.leaves(outputs):
        numbers = np.nan_to_num(np.asarray(raw(array), float).ravel(), posinf=0, neginf=0)
        weights = 2 + np.cos(np.arange(len(numbers)))
        sums += [float(np.maximum(sign * numbers, 0) @ weights) for sign in (1, -1)]
    return sums


@functools.cache
def _tools() -> str:
    """A hash of all besides the user's code that shapes its program: ours, and every package."""
    installed = {f"{found.name} {found.version}" for found in importlib.metadata.distributions()}
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(str([sorted(installed), sources]).encode()).hexdigest()[:16]
