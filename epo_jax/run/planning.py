"""From a config to the trainer that `train` and `build` run."""

from epo_jax.algorithms import TRAINERS
from epo_jax.algorithms.common import AgentSettings
from epo_jax.algorithms.trainer import Trainer
from epo_jax.run import devices as pool
from epo_jax.run import user_code
from epo_jax.settings import ConfigError


def check_kind(config: AgentSettings) -> None:
    if type(config) not in TRAINERS:
        raise ConfigError(f"config={config!r} must be a Config, such as Config(env='CartPole-v1').")


def trainer_for(config: AgentSettings, devices: pool.Devices) -> Trainer:
    trainer = TRAINERS[type(config)].create(config, len(devices), pool.memory_each(devices))
    config.check_env(trainer.env)
    return user_code.with_digests(trainer)
