"""The option-critic (Bacon et al., arXiv 1609.05140), as an agent for PPO."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.agents.actor_critic import ActorCritic
from epo_jax.agents.genome import Genome
from epo_jax.agents.protocol import AgentOutput, Decision, Memory, ParamGroups
from epo_jax.agents.trajectory import Trajectory
from epo_jax.envs.observations import Observations
from epo_jax.naming import static, stored
from epo_jax.networks.options import OptionActor, OptionHeads, OptionValues
from epo_jax.ops.distributions import Categorical
from epo_jax.ops.linalg import row_sum
from epo_jax.ops.randomness import noise as draw
from epo_jax.settings import Count, NonNegative, Settings


class Options(Settings):
    """The actor picks one of several policies, and follows it until that one ends itself."""

    count: Count = 4
    """Options to choose from."""
    cost: NonNegative = 0.0
    """What ending an option costs, in reward units. It makes options last longer."""
    entropy_weight: NonNegative = 0.01
    """The weight of the entropy bonus on the choice of options."""


class Choice(NamedTuple):
    """A step's `extras`. Options are one-hot."""

    previous: Array | None  # for recurrent layers
    before: Array  # the option that led here, or zeros at an episode's start
    option: Array  # the one that acted
    drawn: Array  # whether that one was chosen here


class OptionCritic(ActorCritic):
    """Its memory also has the running "option", one-hot."""

    option_cost: Array = stored("option_cost", kw_only=True)
    option_entropy: Array = stored("option_entropy", kw_only=True)
    options: int = static(kw_only=True)

    @classmethod
    def of(cls, agent: ActorCritic, options: Options) -> Self:
        assert agent.critic is not None
        actor, count = agent.actor, options.count
        shape = actor.network, actor.head, actor.actions, actor.own_noise, actor.choices
        networks: dict[str, Any] = {
            "actor": OptionActor(*shape, count),
            "critic": OptionValues(agent.critic.network, agent.critic.bins, count),
        }
        return cls(
            **vars(agent) | networks,
            option_cost=jnp.asarray(options.cost),
            option_entropy=jnp.asarray(options.entropy_weight),
            options=count,
        )

    def initial_memory(self, shape: tuple[int, ...]) -> Memory:
        none = jnp.zeros((*shape, self.options), jnp.float32)
        return super().initial_memory(shape) | {"option": none}

    def noise(self, key: Array, steps: int, shape: tuple[int, ...]) -> Any:
        action_key, ending_key, choice_key = jax.random.split(key, 3)
        return (
            super().noise(action_key, steps, shape),
            draw(jax.random.uniform, ending_key, (steps, *shape)),
            Categorical.noise(choice_key, steps, (*shape, self.options)),
        )

    def act(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array, noise: Any
    ) -> Decision:
        action_noise, threshold, gumbel = (None, 0.5, 0.0) if noise is None else noise
        threshold = jnp.where(self.temperature > 0, threshold, 0.5)
        gumbel = jnp.where(self.temperature > 0, gumbel, 0.0)
        outputs = self._run_to_act(params, genome, memory, observation, greedy=noise is None)
        heads, before = outputs["actor"].output, memory["option"]
        drawn = _going_on(heads, before) <= threshold
        fresh = jax.nn.one_hot(heads.choice.from_noise(gumbel), self.options, dtype=jnp.float32)
        option = jnp.where(drawn[..., None], fresh, before)
        decision = self._decide(heads.policy(option), outputs, memory, action_noise)
        return decision._replace(
            memory=decision.memory | {"option": option},
            extras=Choice(decision.extras, before, option, drawn),
        )

    def value(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array
    ) -> Array:
        inputs = params, genome, memory, observation, self._previous(memory)
        outputs = self._run(["actor", "critic"], *inputs)
        values = self.value_range.decode(outputs["critic"].output)
        return arrival_value(outputs["actor"].output, values, memory["option"])

    def unroll(
        self, params: ParamGroups, genome: Genome, memory: Memory, trajectory: Trajectory
    ) -> AgentOutput:
        choice = trajectory.extras
        outputs = super().unroll(params, genome, memory, trajectory.replace(extras=choice.previous))
        heads = outputs.distribution
        outputs = outputs._replace(distribution=heads.policy(choice.option))
        if outputs.critic is None:
            return outputs
        values = jax.lax.stop_gradient(self.value_range.decode(outputs.critic))
        return outputs._replace(
            critic=(choice.option[..., None] * outputs.critic).sum(axis=-2),
            arrival=arrival_value(heads, values, choice.before),
            losses=self._losses(heads, values, choice),
        )

    def next_value(
        self, params: ParamGroups, genome: Genome, memory: Memory, step: Trajectory
    ) -> Array:
        return super().next_value(params, genome, memory | {"option": step.extras.option}, step)

    def for_valuing(self) -> Self:
        return self.replace(running=("actor", "critic"))  # values depend on β and π_Ω

    def needs(self, role: str) -> Observations:
        parts = super().needs("actor").parts + super().needs(role).parts
        return self.observations.only(parts.__contains__)

    def _previous(self, memory: Memory) -> Array | None:
        previous = super()._previous(memory)
        return None if previous is None else jnp.concatenate([previous, memory["option"]], axis=-1)

    def _losses(self, heads: OptionHeads, values: Array, choice: Choice) -> dict[str, Array]:
        baseline = jax.lax.stop_gradient(row_sum(heads.choice.probs * values))
        advantages = values - baseline[..., None]
        ending = row_sum(choice.before * heads.termination * (advantages + self.option_cost))
        choosing = -row_sum(choice.option * heads.choice.log_probs * advantages)
        ending, choosing = self.value_range.in_hundredths(jnp.stack([ending, choosing]))
        choosing -= self.option_entropy * heads.choice.entropy()
        return {"termination_loss": ending, "option_loss": jnp.where(choice.drawn, choosing, 0.0)}


def arrival_value(heads: OptionHeads, values: Array, before: Array) -> Array:
    """U(s, o) = (1 − β(s, o))·Q(s, o) + β(s, o)·V(s). With no option `before`, it is V(s)."""
    going_on = _going_on(heads, before)
    fresh = row_sum(heads.choice.probs * values)
    return going_on * row_sum(before * values) + (1 - going_on) * fresh


def _going_on(heads: OptionHeads, before: Array) -> Array:
    return row_sum(before * (1 - heads.termination))
