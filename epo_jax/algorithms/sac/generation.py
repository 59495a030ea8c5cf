"""Discrete SAC as a `Trainer`: one generation, as one device runs it."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from epo_jax.agents.genome import Genome
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.agents.soft import SoftActorCritic
from epo_jax.algorithms import common
from epo_jax.algorithms.epo.schedules import CURVES
from epo_jax.algorithms.evaluation import judged
from epo_jax.algorithms.observing import observe
from epo_jax.algorithms.playing import Playing, Tally
from epo_jax.algorithms.sac.config import SACConfig
from epo_jax.algorithms.sac.losses import loss, targets
from epo_jax.algorithms.starting import actor_only, first_policy, try_modules
from epo_jax.algorithms.trainer import Calls, Metrics, Record, State
from epo_jax.data.batch import Batch
from epo_jax.data.replay import Replay, Steps
from epo_jax.data.rollout import RolloutState
from epo_jax.envs.actions import Discrete
from epo_jax.naming import stored
from epo_jax.networks.decoders import Decoder
from epo_jax.networks.heads import TwinCritic
from epo_jax.ops.collectives import pooled_mean
from epo_jax.ops.randomness import generation_key, split_keys
from epo_jax.ops.statistics import RunningMoments
from epo_jax.settings import ConfigError

_LOG_ALPHAS = -20.0, 20.0  # where the target cannot be met, α must still be able to come back
_BUFFER_COPIES = 2  # a state stays whole while the next is computed


class Learner(struct.PyTreeNode):
    slow: ParamGroups = stored("slow")  # the critics, and any encoder of theirs
    optimizer_state: Any = stored("optimizer", foreign=True)
    log_alpha: Array = stored("log_alpha")


class Shared(struct.PyTreeNode):
    learner: Learner = stored("learner")
    tally: Tally = stored("tally")
    block: RunningMoments = stored("block")  # of the returns that will next challenge the record


class PerDevice(struct.PyTreeNode):
    rollout: RolloutState = stored("rollout")
    replay: Replay = stored("replay")


SACState = State[Shared, PerDevice]


class SAC(Playing):
    name = "sac"

    config: SACConfig

    @classmethod
    def create(cls, config: SACConfig, devices: int, memory: float) -> Self:
        env = config.make_env()
        if not isinstance(env.actions, Discrete):
            raise ConfigError(
                f"SACConfig needs one discrete choice, but env has {len(env.actions.choices)}, and "
                f"{env.actions.numbers} continuous number(s). Config would work."
            )
        if config.decoder and not env.observations.pictures.parts:
            raise ConfigError("decoder needs observations with a picture. Use decoder=None.")
        config = config.resolved(env)
        common.check_fit(config, env, {"actor": config.actor, "critic": config.critic})
        envs = common.envs_each(config.num_envs, 16, devices, f"one for each of {devices} devices")
        resolved = common.canonicalize(config, total_steps=1, num_envs=None)
        trainer = cls(resolved, env, np.int32(0), devices, (), envs)  # type: ignore[arg-type]
        if config.decoder and len(set(trainer.new_agent.encoder_groups)) > 1:
            raise ConfigError(
                "With a decoder, actor and critic share an encoder. The same encoder, latents and "
                "reads for both would work."
            )
        common.check_memory(trainer._bytes_by_setting(), memory)
        steps = config.total_steps, trainer.steps_per_generation
        return trainer.replace(generations=common.generation_count(*steps))

    @property
    def new_agent(self) -> SoftActorCritic:
        config, actor = self.config, actor_only(self.config, self.env)
        critic = TwinCritic(config.critic, self.env.actions.size)
        agent = SoftActorCritic(**vars(actor.replace(critic=critic)))
        agent = agent.replace(detach_actor=agent.encoder_groups == ["encoder", "encoder"])
        if config.decoder is None:
            return agent
        variational = config.decoder == "variational"
        return agent.replace(decoder=Decoder(agent.reads("actor").pictures, variational))

    @property
    def slots(self) -> int:
        """Of each environment's ring in the buffer."""
        config = self.config
        return config.rollout_length * math.ceil(config.buffer_size / self.steps_per_generation)

    def user_calls(self) -> Calls:
        return {name: trial.call for name, trial in try_modules(self.new_agent, 0).items()}

    def with_new_episodes(self, stored: PerDevice, fresh: PerDevice) -> PerDevice:
        return fresh.replace(replay=stored.replay)

    def init(self, key: Array, start: Policy | None = None) -> SACState:
        run_key, weight_key, env_key = split_keys(jax.random.wrap_key_data(key), 2, 1, self.axis)
        agent = self.new_agent
        rollout = self.first_rollout(agent, Genome(), env_key)
        policy = first_policy(self, agent, Genome(), weight_key, rollout.observation, start)
        slow = {group: policy.params[group] for group in agent.groups_of("critic")}
        log_alpha = jnp.log(self.config.initial_alpha)
        learner = Learner(slow, self.optimizer.init(policy.params), log_alpha)
        return State(
            key=jax.random.key_data(run_key),
            generation=jnp.zeros((), jnp.int32),
            policy=policy,
            record=Record.none(policy),
            shared=Shared(learner, Tally.empty(), RunningMoments.empty()),
            per_device=PerDevice(rollout, Replay.empty(rollout.observation[:, 0], self.slots)),
        )

    def step(self, state: SACState) -> tuple[SACState, Metrics]:
        shared, own = state.shared, state.per_device
        key = generation_key(state.key, state.generation)
        play_key, learn_key = split_keys(key, 0, 2, self.axis)

        played = self.play(state.policy, own.rollout, shared.tally, play_key)
        replay = own.replay.add(Steps.of(Batch.of(played.trajectory, {})))
        policy = observe(self, state.policy, played.trajectory.observation)
        curve = CURVES.get(self.config.schedule, jnp.ones_like)
        scale = jnp.asarray(curve(self.progress(state.generation)), jnp.float32)
        policy, learner, losses = self.learn(policy, shared.learner, replay, scale, learn_key)

        fault = common.fault(played.metrics["fault"], (losses, policy.params))
        metrics = played.metrics | losses | {"alpha": jnp.exp(learner.log_alpha), "fault": fault}
        shared, own = Shared(learner, played.tally, shared.block), PerDevice(played.rollout, replay)
        after = State(state.key, state.generation + 1, policy, state.record, shared, own)
        after, evaluation = judged(self, state, after, played.finished.returns, alike=1)
        return after, metrics | evaluation

    def learn(
        self, policy: Policy, learner: Learner, replay: Replay, scale: Array, key: Array
    ) -> tuple[Policy, Learner, Metrics]:
        config, (draw_key, noise_key) = self.config, jax.random.split(key)
        agent: Any = policy.agent

        def update(carry: tuple[ParamGroups, Learner], drawn: tuple[Array, Array]) -> Any:
            (params, learner), (places, key) = carry, drawn
            steps, alpha = replay.take(places), jnp.exp(learner.log_alpha)
            target = targets(config, agent, params, learner.slow, alpha, steps)
            found = jax.grad(loss, has_aux=True)(params, config, agent, alpha, steps, target, key)
            gradients, metrics = pooled_mean(found, self.axis)
            params, optimizer_state = self.descend(
                params, gradients, learner.optimizer_state, scale
            )
            followed = {group: params[group] for group in learner.slow}
            slow = optax.incremental_update(followed, learner.slow, config.tau)
            # Gradient descent on ln α·(entropy − target).
            excess = metrics["entropy"] - metrics.pop("entropy_target")
            log_alpha = learner.log_alpha - config.alpha_learning_rate * excess
            learner = Learner(slow, optimizer_state, jnp.clip(log_alpha, *_LOG_ALPHAS))
            return (params, learner), metrics

        places = replay.draw(draw_key, config.updates, math.ceil(config.batch_size / self.devices))
        drawn = places, jax.random.split(noise_key, config.updates)
        (params, learner), metrics = jax.lax.scan(update, (policy.params, learner), drawn)
        return policy.replace(params=params), learner, jax.tree.map(jnp.mean, metrics)

    def _bytes_by_setting(self) -> dict[str, float]:
        """An estimate for one device."""
        config, features, actions = self.config, self.env.observations.size, self.env.actions.size
        observation = jax.eval_shape(lambda: self.env.reset(jax.random.key(0)))[1]
        step = 2 * features * observation.dtype.itemsize + 10
        widths = sum(config.actor.widths) + 2 * sum(config.critic.widths)
        rows = math.ceil(config.batch_size / self.devices)
        played = self.envs * config.rollout_length
        return {
            "buffer_size": _BUFFER_COPIES * step * (self.envs * self.slots - played),
            "num_envs": (2 + _BUFFER_COPIES) * step * played,
            "batch_size": 4 * rows * (8 * features + 4 * widths),
            "updates": 4 * config.updates * (rows + 8),
            "actor": common.BYTES_A_WEIGHT * common.weights_of(config.actor, features, actions),
            "critic": 2
            * common.BYTES_A_WEIGHT
            * common.weights_of(config.critic, features, actions),
        }
