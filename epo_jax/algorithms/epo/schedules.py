"""Schedules of the factor on all step sizes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

CURVES: dict[str, optax.Schedule] = {
    "linear": optax.linear_schedule(1.0, 0.0, transition_steps=1),
    "cosine": optax.cosine_decay_schedule(1.0, decay_steps=1),
}
"""Over the share of the run that is done, since its length is not compiled in."""


class ScheduleState(NamedTuple):
    learning_rate_scale: Array
    epoch_kl: Array  # the mean over this epoch's minibatches, as far as they have come


class Schedule:
    """Keeps the factor as it is."""

    def start_generation(self, learning_rate_scale: Array, progress: Array) -> ScheduleState:
        return ScheduleState(learning_rate_scale, jnp.zeros((), jnp.float32))

    def after_update(self, state: ScheduleState, index: Array, kl: Array) -> ScheduleState:
        """After the generation's gradient step of this `index`."""
        return state


@dataclasses.dataclass(frozen=True)
class Decay(Schedule):
    curve: optax.Schedule

    def start_generation(self, learning_rate_scale: Array, progress: Array) -> ScheduleState:
        return super().start_generation(jnp.asarray(self.curve(progress), jnp.float32), progress)


@dataclasses.dataclass(frozen=True)
class KLSchedule(Schedule):
    """Follows each epoch's mean KL, and keeps the actor's rate in [1e-6, 1e-2]."""

    target: float
    learning_rate: float
    minibatches: int

    def after_update(self, state: ScheduleState, index: Array, kl: Array) -> ScheduleState:
        scale, kl = state.learning_rate_scale, kl / self.minibatches + state.epoch_kl
        epoch_ends = (index + 1) % self.minibatches == 0
        scale = jnp.where(epoch_ends, self.adapted(scale, kl), scale)
        return ScheduleState(scale, jnp.where(epoch_ends, 0.0, kl))

    def adapted(self, scale: Array, kl: Array) -> Array:
        scale = jnp.where(kl > 2 * self.target, scale / 1.5, scale)
        scale = jnp.where(kl < self.target / 2, scale * 1.5, scale)
        rate = jnp.maximum(self.learning_rate, 1e-12)
        return jnp.clip(scale, 1e-6 / rate, 1e-2 / rate)
