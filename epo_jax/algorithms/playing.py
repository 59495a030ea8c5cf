"""What trainers share whose one policy plays for a fixed number of steps in each generation."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.agents.trajectory import Trajectory
from epo_jax.algorithms.observing import count_losses
from epo_jax.algorithms.optimizers import make_optimizer
from epo_jax.algorithms.trainer import AnyState, Metrics, Trainer
from epo_jax.data.rollout import RolloutState, collect, start_keys, start_rollout
from epo_jax.envs import info
from epo_jax.naming import static, stored
from epo_jax.population.fitness import Finished, Scores


class Tally(struct.PyTreeNode):
    """Of the episodes so far, alike on all devices."""

    scores: Scores = stored("scores")
    loss_streak: Array = stored("loss_streak")

    @classmethod
    def empty(cls) -> "Tally":
        return cls(Scores.empty(1), jnp.zeros((), jnp.float32))


class Played(NamedTuple):
    rollout: RolloutState
    trajectory: Trajectory  # [time, environments, 1]
    finished: Finished
    tally: Tally
    metrics: Metrics  # its "fault" is the environment's alone


class Playing(Trainer, abc.ABC):
    """Its config has `rollout_length` and `learning_rate`, and its `per_device` a `rollout`."""

    envs: int = static()  # on one device

    @property
    def steps_per_generation(self) -> int:
        return self.devices * self.envs * self.config.rollout_length

    def env_states(self, state: AnyState) -> Any:
        return state.per_device.rollout.env_state

    def first_rollout(self, agent: Any, genome: Any, key: Array) -> RolloutState:
        return start_rollout(self.env, agent, genome, start_keys(key, (self.envs, 1), False))

    def play(self, player: Policy, rollout: RolloutState, tally: Tally, key: Array) -> Played:
        acting = player.agent, player.params, player.genome
        rollout, steps = collect(self.env, *acting, rollout, key, self.config.rollout_length)
        finished = Finished.of(steps, jnp.array(True), self.axis)
        lost, streak, fault = count_losses(self, tally.loss_streak, steps)
        scores = tally.scores.with_latest(finished)
        metrics = scores.metrics(finished) | {"lost_episodes": lost, "fault": fault}
        metrics |= info.means(steps.info, steps.finished, self.axis)
        return Played(rollout, steps, finished, Tally(scores, streak), metrics)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        config = self.config
        return make_optimizer(config.optimizer, config.learning_rate, config.weight_decay)

    def descend(
        self, weights: ParamGroups, gradients: ParamGroups, state: Any, scale: ArrayLike = 1.0
    ) -> tuple[Any, Any]:
        change, state = self.optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, optax.tree.scale(scale, change)), state
