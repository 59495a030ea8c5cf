"""The agent of discrete SAC: an actor, and two Q networks."""

from jax import Array

from epo_jax.agents.actor_critic import ActorCritic
from epo_jax.agents.genome import Genome
from epo_jax.agents.protocol import Memory, ParamGroups
from epo_jax.networks.heads import NetworkOutput
from epo_jax.ops.linalg import row_sum


class SoftActorCritic(ActorCritic):
    """Its critic gives [..., 2, actions], in reward units."""

    def outputs(
        self, params: ParamGroups, observation: Array, *roles: str
    ) -> dict[str, NetworkOutput]:
        return self._run(list(roles), params, Genome(), {}, observation, None)

    def value(
        self, params: ParamGroups, genome: Genome, memory: Memory, observation: Array
    ) -> Array:
        """Σ π·min Q, which counts later steps' entropy as reward."""
        outputs = self.outputs(params, observation, "actor", "critic")
        return row_sum(outputs["actor"].output.probs * outputs["critic"].output.min(axis=-2))
