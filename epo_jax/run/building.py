"""`build`: a run as two functions, for a loop of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.algorithms.common import AgentSettings, BasePlan, Metrics
from epo_jax.ops.randomness import checked_key
from epo_jax.run import devices as pool
from epo_jax.run import loop, resuming
from epo_jax.run.planning import check_kind, plan_for
from epo_jax.settings import ConfigError, is_tracer
from epo_jax.store.checkpoints import to_arrays


class Algorithm(NamedTuple):
    """`state = init(key)`, then `state, metrics = step(state)` for each generation."""

    init: Callable[[Array], pool.State]
    step: Callable[[pool.State], tuple[pool.State, Metrics]]


def build(config: AgentSettings, *, devices: Sequence[Any] | None = None) -> Algorithm:
    """The pure, compiled functions that `train` runs, for a loop of your own.

    init, step = build(Config(env="CartPole-v1"))
    state, metrics = step(init(jax.random.key(0)))
    """
    check_kind(config)
    chosen = pool.choose(devices)
    plan, latest = plan_for(config, chosen), [None]

    def step(state: pool.State) -> tuple[pool.State, Metrics]:
        if state.generation is not latest[0]:  # checking our own would make each step wait
            state = _checked(plan, state)
        state, table = pool.advance(chosen, plan, state, 1, loop.CHUNK_ROWS)
        latest[0] = None if is_tracer(state) else state.generation
        return state, _first_row(table)

    return Algorithm(lambda key: pool.start(chosen, plan, checked_key(key)), step)


def _checked(plan: BasePlan, state: pool.State) -> pool.State:
    """A state from elsewhere, whose policy holds its own environment and some settings."""
    policy, config = state.policy, plan.config
    settings = {"observation_clip": config.observation_clip}
    if hasattr(config, "temperature"):
        settings["temperature"] = config.temperature
    if len({jax.tree.structure(env) for env in (policy.env, plan.env)}) > 1:
        conflicts = ["env is another one there, or has been edited since"]
    elif is_tracer([policy, plan]):  # nothing can be compared or raised, so the config's hold
        ours = {"env": plan.env, **settings}
        theirs = {name: getattr(policy, name) for name in ours}
        ours = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), ours, theirs)
        return state.replace(policy=policy.replace(**ours))
    else:
        conflicts = [*resuming.changed_params(to_arrays({"env": policy.env}), plan.env)]
        conflicts += [
            f"{name} is {getattr(policy, name)} there, not {value}"
            for name, value in settings.items()
            if getattr(policy, name) != value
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
