"""The agent of PPO and of evolution strategies: an actor, and perhaps a critic."""

from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.genome import Genome
from epo_jax.agents.protocol import AgentOutput, Decision, Memory, ParamGroups
from epo_jax.agents.trajectory import Trajectory
from epo_jax.envs.actions import Actions
from epo_jax.envs.observations import PRIVILEGED, Observations
from epo_jax.fingerprints import content
from epo_jax.naming import static, stored
from epo_jax.networks import Actor, Critic, Network
from epo_jax.networks.decoders import Decoder
from epo_jax.networks.encoders import Encoder, Projected
from epo_jax.networks.heads import FIRST_LOG_DEVIATION, NetworkOutput, bound_deviation
from epo_jax.networks.layers import new_params
from epo_jax.networks.recurrent import RecurrentInput, state_size
from epo_jax.networks.user_modules import UserEncoder
from epo_jax.ops.lineage import Lineage
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange


class ActorCritic(struct.PyTreeNode):
    """An `Agent`. Its weights are "actor", "critic", "encoder", "critic_encoder" and "decoder".

    Its memory has each recurrent network's state under "actor" and "critic", and the last
    "action" and "reward".
    """

    observation_moments: RunningMoments | None = stored("observation_moments")
    observation_clip: Array = stored("observation_clip")
    value_range: ValueRange = stored("value_range")
    temperature: Array = stored("temperature")
    observations: Observations = static()
    actions: Actions = static()  # without bounds, which only the environment needs
    actor: Actor = static()
    critic: Critic | None = static(default=None)
    decoder: Decoder | None = static(default=None)  # of the actor's encoder
    share_encoder: bool = static(default=True)
    detach_actor: bool = static(default=False)  # whether its losses leave the encoder alone
    running: tuple[str, ...] = static(default=("actor", "critic"))
    code: tuple[str, ...] = static(default=())  # digests of users' modules, which may be edited

    def init(self, key: Array, genome: Genome) -> ParamGroups:
        def zeros(size: int) -> Array:
            return jnp.zeros((1, genome.size, size), jnp.float32)

        examples: dict[str, tuple[Any, ...]] = {}
        memory = self.with_reward(self.initial_memory((1, genome.size)), zeros(1)[..., 0])
        for role, module in self.networks.items():
            if role in self.encoders:
                examples[self.encoders[role]] = self.encoder_of(role), zeros(self.observations.size)
            size, recurrent = state_size(module.network), None
            if size:
                recurrent = RecurrentInput(zeros(size), self._previous(memory))
            examples[role] = module, zeros(self.input_size(role)), genome.genes, recurrent
        if self.decoder:
            mean = zeros(self.input_size("actor") - self._plain("actor").size)
            examples["decoder"] = (
                self.decoder,
                mean,
                None,
                zeros(self.decoder.gap * self.actions.size),
            )
        return new_params(key, examples)

    def initial_memory(self, shape: tuple[int, ...]) -> Memory:
        sizes = {role: state_size(self.networks[role].network) for role in self._recurrent}
        if sizes:
            sizes["action"] = self.actions.size
        return {name: jnp.zeros((*shape, size), jnp.float32) for name, size in sizes.items()}

    def with_reward(self, memory: Memory, reward: Array) -> Memory:
        if not self._recurrent:
            return memory
        squashed = jnp.sign(reward) * jnp.log1p(jnp.abs(reward))  # rewards come in any size
        return memory | {"reward": squashed[..., None]}

    def noise(self, key: Array, steps: int, shape: tuple[int, ...]) -> Any:
        return self.actor.noise(key, steps, shape)

    def act(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array, noise: Any
    ) -> Decision:
        outputs = self._run_to_act(params, genome, memory, observation, greedy=noise is None)
        return self._decide(outputs["actor"].output, outputs, memory, noise)

    def value(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array
    ) -> Array:
        if self.critic is None:
            raise ValueError("This policy was found by evolution strategies, and has no critic.")
        outputs = self._run(["critic"], params, genome, memory, observation, self._previous(memory))
        return self.value_range.decode(outputs["critic"].output)

    def unroll(
        self, params: ParamGroups, genome: Genome, memory: Memory, trajectory: Trajectory
    ) -> AgentOutput:
        roles = [role for role in self.running if role in self.networks]
        steps = trajectory.observation, trajectory.extras, trajectory.time == 0
        outputs = self._run(roles, params, genome.with_latents(trajectory.latent), memory, *steps)
        actor, critic = (outputs.get(role, NetworkOutput()) for role in ("actor", "critic"))
        return AgentOutput(
            actor.output, critic.output, actor.hidden, _states(outputs), actor.encoded
        )

    def next_value(
        self, params: ParamGroups, genome: Genome, memory: Memory, step: Trajectory
    ) -> Array:
        if self._recurrent:
            memory = memory | {"action": self.actions.encode(step.action)}
            memory = self.with_reward(memory, step.reward)
        return self.value(params, genome.with_latents(step.latent), memory, step.next_observation)

    def constrain(self, params: ParamGroups) -> ParamGroups:
        return params | {"actor": bound_deviation(params["actor"])}

    def inherit(self, params: ParamGroups, lineage: Lineage) -> ParamGroups:
        return self._with_own_noise(params, lineage.inherit)

    def widen(self, params: ParamGroups, genes: Any) -> ParamGroups:
        floor = jnp.where(genes[:, None], FIRST_LOG_DEVIATION, -jnp.inf)
        return self._with_own_noise(params, lambda noise: jnp.maximum(noise, floor))

    def for_acting(self) -> Self:
        return self.replace(running=("actor",))

    def for_valuing(self) -> Self:
        return self.replace(running=("critic",))

    def hidden_size(self, params: ParamGroups, genome: Genome) -> int:
        def hidden() -> Array:
            zeros = jnp.zeros((1, genome.size), jnp.float32)
            memory = self.with_reward(self.initial_memory(zeros.shape), zeros)
            observation = jnp.zeros((*zeros.shape, self.observations.size), jnp.float32)
            outputs = self._run(
                ["actor"], params, genome, memory, observation, self._previous(memory)
            )
            return outputs["actor"].hidden

        return jax.eval_shape(hidden).shape[-1]

    def needs(self, role: str) -> Observations:
        if role not in self.networks:
            return Observations(())
        parts = self.reads(role).parts + (self.observations.mask.parts if role == "actor" else ())
        return self.observations.only(parts.__contains__)

    def reads(self, role: str) -> Observations:
        """The parts that are a network's inputs."""
        return parts_read(self.networks[role].network, role, self.observations)

    def encode(self, params: ParamGroups, observation: Array) -> Array:
        encoder: Any = self.encoder
        return encoder.apply({"params": params["encoder"]}, observation)

    def normalize(self, observation: Array, limit: float | None = None) -> Array:
        observation = observation.astype(jnp.float32)
        if self.scales_pictures:
            return observation / self.observations.parts[0].scale
        if self.observation_moments is None:
            return observation
        bound = self.observation_clip if limit is None else limit
        return jnp.clip(self.observation_moments.normalize(observation), -bound, bound)

    @property
    def scales_pictures(self) -> bool:
        """Under an encoder, a statistic for each pixel would make one shape differ by place."""
        return bool(self.encoders) and self.observations.image is not None

    @property
    def networks(self) -> dict[str, Any]:
        return {"actor": self.actor} | ({"critic": self.critic} if self.critic else {})

    @property
    def encoders(self) -> dict[str, str]:
        """For each network that has an encoder, the group of its weights."""
        kinds = {role: module.network.encoder for role, module in self.networks.items()}
        roles = [role for role, kind in kinds.items() if kind is not None]
        different = {
            (content(kinds[role]), self.networks[role].network.latents, self._encoded(role))
            for role in roles
        }
        shared = self.share_encoder and len(different) == 1
        return dict(
            zip(roles, ["encoder", "encoder" if shared else "critic_encoder"], strict=False)
        )

    @property
    def encoder(self) -> nn.Module | None:
        return next(map(self.encoder_of, self.encoders), None)

    @property
    def has_modules(self) -> bool:
        return any(module.network.has_modules for module in self.networks.values())

    @property
    def encoder_groups(self) -> list[str]:
        return list(self.encoders.values())

    def groups_of(self, role: str) -> list[str]:
        return [role, self.encoders[role]] if role in self.encoders else [role]

    def encoder_of(self, role: str) -> nn.Module:
        network = self.networks[role].network
        encoder: nn.Module = Encoder(self.observations, self._encoded(role), network.dtype)
        if isinstance(network.encoder, nn.Module):
            encoder = UserEncoder(network.encoder, self.observations, self._encoded(role))
        return Projected(encoder, network.latents) if network.latents else encoder

    def input_size(self, role: str) -> int:
        """The features that a network's torso reads, apart from genes."""
        size = self._plain(role).size
        if role not in self.encoders:
            return size
        key, row = jax.random.key(0), jnp.zeros((1, self.observations.size), jnp.float32)
        return size + jax.eval_shape(self.encoder_of(role).init_with_output, key, row)[0].shape[-1]

    def _encoded(self, role: str) -> Observations:
        """The parts that go through a network's encoder."""
        encoder, reads = self.networks[role].network.encoder, self.reads(role)
        if encoder is None:
            return Observations(())
        return reads if isinstance(encoder, nn.Module) else reads.pictures

    def _plain(self, role: str) -> Observations:
        """The parts that go straight to its torso."""
        return self.reads(role).without(self._encoded(role))

    def _mask(self, observation: Array) -> Array | None:
        # In the order of the actions' arrays, which JAX sorts by key.
        parts = sorted(self.observations.mask.parts, key=lambda part: part.path)
        return self.observations.take(parts, observation) != 0 if parts else None

    @property
    def _recurrent(self) -> list[str]:
        return [role for role, module in self.networks.items() if module.network.memory]

    def _previous(self, memory: Memory) -> Any:
        """The last action and reward, as any recurrent layer reads them."""
        if not self._recurrent:
            return None
        return jnp.concatenate([memory["action"], memory["reward"]], axis=-1)

    def _run_to_act(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array, greedy: bool
    ) -> dict[str, NetworkOutput]:
        # A recurrent critic must keep up, if values are to be asked for later.
        roles = [role for role in self.running if role == "actor" or role in self._recurrent]
        agent = self.replace(temperature=1.0) if greedy else self
        return agent._run(roles, params, genome, memory, observation, self._previous(memory))

    def _decide(
        self, distribution: Any, outputs: dict[str, NetworkOutput], memory: Memory, noise: Any
    ) -> Decision:
        action, after = distribution.greedy(), {}
        if noise is not None:
            action = jnp.where(self.temperature > 0, distribution.from_noise(noise), action)
        if self._recurrent:
            states = {role: memory[role] for role in self._recurrent} | _states(outputs)
            after = states | {"action": self.actions.encode(action)}
        return Decision(after, action, distribution.log_prob(action), self._previous(memory))

    def _run(
        self,
        roles: list[str],
        params: ParamGroups,
        genome: Genome,
        memory: Memory,
        observation: Array,
        previous: Any,
        first: Array | None = None,
    ) -> dict[str, NetworkOutput]:
        """A pass through these networks. A shared encoder runs once."""
        normalized, encoders = self.normalize(observation), self.encoders
        outputs, encoded = {}, dict[str, Any]()
        for role in roles:
            inputs, weights, recurrent = [], params[role], None
            if group := encoders.get(role):
                if group not in encoded:
                    variables = {"params": params[group]}
                    encoded[group] = self.encoder_of(role).apply(variables, observation)
                detached = role == "actor" and self.detach_actor
                inputs.append(jax.lax.stop_gradient(encoded[group]) if detached else encoded[group])
            if parts := self._plain(role).parts:
                inputs.append(self.observations.take(parts, normalized))
            if role in self._recurrent:
                recurrent = RecurrentInput(memory[role], previous, first)
            arguments = [jnp.concatenate(inputs, axis=-1), genome.genes, recurrent]
            if role == "actor":
                # Temperature 0 acts greedily, and has no density: its actions are scored at 1.
                arguments.append(jnp.where(self.temperature > 0, self.temperature, 1.0))
                arguments.append(self._mask(observation))
                weights = self._by_column(params, genome)["actor"]
            output = self.networks[role].apply({"params": weights}, *arguments, method="run")
            outputs[role] = output._replace(encoded=encoded[group] if group else None)
        return outputs

    def _by_column(self, params: ParamGroups, genome: Genome) -> ParamGroups:
        """With the weights that each gene has of its own in the genome's order."""
        if genome.places is None:
            return params
        return self._with_own_noise(params, lambda noise: noise[genome.places])

    def _with_own_noise(self, params: ParamGroups, change: Callable[[Array], Array]) -> ParamGroups:
        if not self.actor.own_noise:
            return params
        noise = change(jnp.asarray(params["actor"]["log_deviation"]))
        return params | {"actor": params["actor"] | {"log_deviation": noise}}


def parts_read(network: Network, role: str, observations: Observations) -> Observations:
    if (keys := network.reads) is not None:
        return observations.only(lambda part: str(part.key) in keys)
    return observations.only(lambda part: role == "critic" or part.role != PRIVILEGED)


def _states(outputs: dict[str, NetworkOutput]) -> Memory:
    return {role: output.states for role, output in outputs.items() if output.states is not None}
