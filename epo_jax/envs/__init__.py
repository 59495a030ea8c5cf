"""Environments: one small protocol, and an adapter for each outside library."""

from epo_jax.envs.config import EnvSettings
from epo_jax.envs.protocol import Environment, TimeStep
from epo_jax.envs.task import Task

__all__ = ["EnvSettings", "Environment", "Task", "TimeStep"]
