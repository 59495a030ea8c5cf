"""Pre-training as a `Trainer`: one generation, as one device runs it."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.agents.actor_critic import ActorCritic
from epo_jax.agents.genome import Genome
from epo_jax.agents.policy import Policy, check_gene, decide
from epo_jax.agents.protocol import ParamGroups
from epo_jax.algorithms import common
from epo_jax.algorithms.playing import Playing, Tally
from epo_jax.algorithms.pretrain.config import PretrainConfig
from epo_jax.algorithms.pretrain.losses import LOSSES, Pairs, inverse_model
from epo_jax.algorithms.starting import actor_only, first_policy, random_policy, try_modules
from epo_jax.algorithms.trainer import Calls, Metrics, Record, State
from epo_jax.data.batch import Minibatches
from epo_jax.data.rollout import RolloutState
from epo_jax.fingerprints import fixed_numbers
from epo_jax.naming import static, stored
from epo_jax.networks.decoders import Decoder
from epo_jax.networks.layers import new_params
from epo_jax.ops.collectives import pooled_mean
from epo_jax.ops.randomness import generation_key, split_keys
from epo_jax.settings import ConfigError


class Shared(struct.PyTreeNode):
    optimizer_state: Any = stored("optimizer", foreign=True)
    tally: Tally = stored("tally")


class PerDevice(struct.PyTreeNode):
    rollout: RolloutState = stored("rollout", foreign=True)  # the player decides its memory


PretrainState = State[Shared, PerDevice]
"""Its policy has the weights of an "encoder", and of a "decoder" or an "inverse" model."""


class Pretrain(Playing):
    name = "pretrain"

    config: PretrainConfig
    minibatch_count: int = static()
    given: Policy | None = None  # the config's player

    @classmethod
    def create(cls, config: PretrainConfig, devices: int, memory: float) -> Self:
        env = config.make_env()
        if config.method == "vae" and not env.observations.pictures.parts:
            raise ConfigError(
                "method='vae' needs observations with a picture. method='inverse' with an encoder "
                "of your own would work."
            )
        config = config.resolved(env)
        common.check_fit(config, env, {"actor": config.actor})
        if config.player is not None:
            check_gene(config.player, None)
            common.check_spaces("player", config.player.env, env)
        envs = common.envs_each(config.num_envs, 64, devices, f"one for each of {devices} devices")
        steps = envs * config.rollout_length
        count = common.minibatch_count(config.minibatches, 16, steps, "steps")
        features = env.observations.size
        needs = {
            "num_envs": 16 * steps * features * (1 + 8 / count),
            "epochs": 4 * steps * config.epochs,
            "actor": common.BYTES_A_WEIGHT * 16 * features * (config.actor.latents or 0),
        }
        common.check_memory(needs, memory)
        sizes = {"total_steps": 1, "num_envs": None, "minibatches": None}
        resolved = common.canonicalize(config, **sizes, player=None)
        generations = common.generation_count(config.total_steps, steps * devices)
        player = jax.device_get(config.player)  # free of the devices that trained it
        return cls(resolved, env, np.int32(generations), devices, (), envs, count, player)  # type: ignore[arg-type]

    @property
    def new_agent(self) -> ActorCritic:
        agent = actor_only(self.config, self.env)
        if self.config.method == "inverse":
            return agent
        pictures, gap = agent.reads("actor").pictures, self.config.gap or 0
        return agent.replace(decoder=Decoder(pictures, variational=True, logits=True, gap=gap))

    @property
    def player(self) -> Policy:
        player = self.given or random_policy(self.env)
        return player.replace(genome=player.genome.take(jnp.reshape(player.fittest, 1)))

    def user_calls(self) -> Calls:
        calls: Calls = {name: x.call for name, x in try_modules(self.new_agent, 0).items()}
        if (player := self.given) is not None:
            rows = jax.ShapeDtypeStruct((8, self.env.observations.size), jnp.float32)
            calls["player"] = lambda: decide(player, fixed_numbers(rows), None, None, None, None)[0]
        return calls

    def init(self, key: Array, start: Policy | None = None) -> PretrainState:
        keys = split_keys(jax.random.wrap_key_data(key), 3, 1, self.axis)
        (run_key, weight_key, head_key, env_key), agent = keys, self.new_agent
        rollout = self.first_rollout(self.player.agent, self.player.genome, env_key)
        start = start and start.encoder_only()
        policy = first_policy(self, agent, Genome(), weight_key, rollout.observation, start)
        params = {name: x for name, x in policy.params.items() if name != "actor"}
        if self.config.method == "inverse":
            both = jnp.zeros(2 * (self.config.actor.latents or 0), jnp.float32)
            head = inverse_model(agent, self.config.gap or 1)
            params |= new_params(head_key, {"inverse": (head, both)})
        policy, zero = policy.replace(params=params), jnp.zeros((), jnp.int32)
        shared, own = Shared(self.optimizer.init(params), Tally.empty()), PerDevice(rollout)
        return State(jax.random.key_data(run_key), zero, policy, Record.none(policy), shared, own)

    def step(self, state: PretrainState) -> tuple[PretrainState, Metrics]:
        config, shared, agent = self.config, state.shared, state.policy.agent
        key = generation_key(state.key, state.generation)
        play_key, deal_key, noise_key = split_keys(key, 0, 3, self.axis)
        played = self.play(self.player, state.per_device.rollout, shared.tally, play_key)
        pairs = Pairs.of(played.trajectory, config.gap or 0)
        sizes = config.rollout_length, self.envs, self.minibatch_count, config.epochs
        minibatches = Minibatches(*sizes, sequences=False)

        def update(carry: tuple[ParamGroups, Any], drawn: tuple[Array, Array]) -> Any:
            (params, optimizer_state), (places, key) = carry, drawn
            inputs = params, config, agent, minibatches.take(places, pairs), key
            found = jax.grad(LOSSES[config.method], has_aux=True)(*inputs)
            gradients, metrics = pooled_mean(found, self.axis)
            return self.descend(params, gradients, optimizer_state), metrics

        places = minibatches.indices(deal_key)
        drawn = places, jax.random.split(noise_key, len(places))
        start = state.policy.params, shared.optimizer_state
        (params, optimizer_state), losses = jax.lax.scan(update, start, drawn)

        losses = jax.tree.map(jnp.mean, losses)
        fault = common.fault(played.metrics["fault"], (losses, params))
        state = state.replace(
            generation=state.generation + 1,
            policy=state.policy.replace(params=params),
            shared=Shared(optimizer_state, played.tally),
            per_device=PerDevice(played.rollout),
        )
        return state, played.metrics | losses | {"fault": fault}
