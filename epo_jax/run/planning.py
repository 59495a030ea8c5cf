"""From a config to the plan that `train` and `build` run."""

from epo_jax.algorithms import METHODS
from epo_jax.algorithms.common import AgentSettings, BasePlan
from epo_jax.run import devices as pool
from epo_jax.run import user_code
from epo_jax.settings import ConfigError


def check_kind(config: AgentSettings) -> None:
    if type(config) not in METHODS:
        raise ConfigError(f"config={config!r} must be a Config, such as Config(env='CartPole-v1').")


def plan_for(config: AgentSettings, devices: pool.Devices) -> BasePlan:
    plan = METHODS[type(config)].make_plan(config, len(devices), pool.memory_each(devices))
    config.check_env(plan.env)
    return user_code.with_digests(plan)
