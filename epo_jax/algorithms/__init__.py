"""The algorithms, each as the same three functions of what one device does."""

from collections.abc import Callable
from typing import Any, NamedTuple

from epo_jax.algorithms.epo import generation as epo_generation
from epo_jax.algorithms.epo import plan as epo_plan
from epo_jax.algorithms.epo import state as epo_state
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.es import generation as es_generation
from epo_jax.algorithms.es import plan as es_plan
from epo_jax.algorithms.es.config import ESConfig


class Method(NamedTuple):
    name: str
    make_plan: Callable[..., Any]  # (config, devices, bytes on each) to a plan
    init: Callable[..., Any]  # (plan, key data, a policy to start from) to a state
    step: Callable[..., Any]  # (plan, state) to a state and a row of metrics
    user_calls: Callable[..., Any]  # a plan to its user's functions by name, with inputs bound


METHODS: dict[type, Method] = {
    Config: Method(
        "epo", epo_plan.make_plan, epo_state.init, epo_generation.step, epo_plan.user_calls
    ),
    ESConfig: Method(
        "es", es_plan.make_plan, es_generation.init, es_generation.step, es_plan.user_calls
    ),
}
