"""`build`: a run as two functions, for a loop of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.algorithms.common import AgentSettings
from epo_jax.algorithms.trainer import AnyState, Metrics, Trainer
from epo_jax.ops.randomness import checked_key
from epo_jax.run import devices as pool
from epo_jax.run import loop, resuming
from epo_jax.run.planning import check_kind, trainer_for
from epo_jax.settings import ConfigError, is_tracer
from epo_jax.store.arrays import to_arrays


class Algorithm(NamedTuple):
    """`state = init(key)`, then `state, metrics = step(state)` for each generation."""

    init: Callable[[Array], AnyState]
    step: Callable[[AnyState], tuple[AnyState, Metrics]]


def build(config: AgentSettings, *, devices: Sequence[Any] | None = None) -> Algorithm:
    """The pure, compiled functions that `train` runs, for a loop of your own.

    init, step = build(Config(env="CartPole-v1"))
    state, metrics = step(init(jax.random.key(0)))
    """
    check_kind(config)
    chosen = pool.choose(devices)
    trainer = trainer_for(config, chosen)
    latest: list[Array | None] = [None]

    def step(state: AnyState) -> tuple[AnyState, Metrics]:
        if state.generation is not latest[0]:  # checking our own would make each step wait
            state = _checked(trainer, state)
        state, table = pool.advance(chosen, trainer, state, 1, loop.CHUNK_ROWS)
        latest[0] = None if is_tracer(state) else state.generation
        return state, _first_row(table)

    return Algorithm(lambda key: pool.start(chosen, trainer, checked_key(key)), step)


def _checked(trainer: Trainer, state: AnyState) -> AnyState:
    """A state from elsewhere, whose policy holds its own environment and some settings."""
    policy, settings = state.policy, trainer.agent_settings
    held = {name: getattr(policy.agent, name) for name in settings}
    if len({jax.tree.structure(env) for env in (policy.env, trainer.env)}) > 1:
        conflicts = ["env is another one there, or has been edited since"]
    elif is_tracer([policy, trainer]):  # nothing can be compared or raised, so the config's hold
        env, settings = jax.tree.map(
            lambda x, like: jnp.asarray(x, like.dtype), (trainer.env, settings), (policy.env, held)
        )
        return state.replace(policy=policy.replace(env=env, agent=policy.agent.replace(**settings)))
    else:
        conflicts = [*resuming.changed_params(to_arrays(policy.env, "env"), trainer.env)]
        conflicts += [
            f"{name} is {held[name]} there, not {value}"
            for name, value in settings.items()
            if held[name] != value
        ]
    if conflicts:
        raise ConfigError(
            f"The state is from another config: {'; '.join(conflicts)}. train(config, key, "
            "init=state.policy) would carry its weights over."
        )
    return state


@jax.jit
def _first_row(table: Metrics) -> Metrics:
    return jax.tree.map(lambda rows: rows[0], table)
