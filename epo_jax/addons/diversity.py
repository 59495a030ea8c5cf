"""A reward for behaviour that tells genes apart: DIAYN (arXiv 1802.06070), DADS (1907.01657)."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from epo_jax.addons.discriminator import Discriminator
from epo_jax.addons.protocol import AddOnOutput, AddOnState, Learning
from epo_jax.agents.policy import Policy
from epo_jax.data.rollout import RolloutState, Trajectory
from epo_jax.envs import Environment
from epo_jax.envs.spaces import Continuous
from epo_jax.networks.layers import new_params
from epo_jax.ops.linalg import log_softmax
from epo_jax.settings import ConfigError, Count, Layers, Natural, NonNegative


class Diversity(Learning):
    """A discriminator guesses the gene from what it does, and good guesses are rewarded.

    For a pool the reward is ln q(gene) + ln(genes). For sampled latents it is minus the squared
    error of the guess, which also sees the action.
    """

    restarts = True  # what it learnt was about other genes

    weight: NonNegative = 1.0
    """The weight of its reward beside the environment's."""
    time_gap: Natural = 1
    """Steps between the two states that the discriminator sees. At 0 it sees one, as in DIAYN."""
    warm_up: Natural = 1
    """Generations that a new discriminator learns for before it gives any reward."""
    width: Count = 64
    """Features in each layer of the discriminator."""
    depth: Layers = 2
    """Layers of the discriminator."""

    def check(self, env: Environment, latents: bool) -> None:
        if not latents:
            raise ConfigError(
                "diversity has no genes to tell apart with num_genes=1. num_genes=8 would work."
            )

    def footprint(self, features: int, width: int) -> tuple[int, int]:
        weights = self.width * (features + self.width * (3 + self.depth))
        return weights, self.width * self.depth + features * (1 + self.time_gap // 16)

    def start(self, key: Array, policy: Policy, slots: RolloutState) -> tuple[AddOnState, Any]:
        states = [policy.normalize(slots.observation)] * (2 if self.time_gap else 1)
        actions = jnp.zeros((*slots.time.shape, policy.env.actions.size), jnp.float32)
        inputs = self.network(policy), states, actions if policy.sampled_latents else None
        past = (
            jnp.repeat(slots.observation[:, :, None], self.time_gap - 1, 2)
            if self.time_gap > 1
            else None
        )
        return AddOnState(new_params(key, {"": inputs})[""], jnp.zeros((), jnp.int32)), past

    def read(
        self,
        own: AddOnState,
        carried: Any,
        policy: Policy,
        window: Trajectory,
        key: Array,
        axis: str | None,
    ) -> AddOnOutput:
        earlier = None
        if carried is not None:
            earlier, carried = look_back(window, carried)
        errors = self.errors(own.params, policy, window, earlier)
        rewards = -errors if policy.sampled_latents else math.log(policy.num_genes) - errors
        bonus = jnp.where(own.kept >= self.warm_up, self.weight * rewards, 0.0)
        return AddOnOutput(own, carried, bonus, earlier)

    def losses(
        self,
        own: AddOnState,
        policy: Policy,
        steps: Trajectory,
        notes: Any,
        hidden: Array,
        axis: str | None,
    ) -> dict[str, Array]:
        return {"diversity_loss": self.errors(own.params, policy, steps, notes).mean()}

    def finish(self, own: AddOnState, policy: Policy) -> AddOnState:
        return own._replace(kept=own.kept + 1)

    def network(self, policy: Policy) -> Discriminator:
        assert policy.genes is not None
        outputs = policy.genes.shape[-1] if policy.sampled_latents else policy.num_genes
        discrete = not isinstance(policy.env.actions, Continuous)
        return Discriminator(outputs, self.width, self.depth, discrete)

    def errors(
        self, params: Any, policy: Policy, steps: Trajectory, earlier: Array | None
    ) -> Array:
        """The discriminator's loss at each step."""
        states = [steps.observation if earlier is None else earlier, steps.next_observation]
        states = list(map(policy.normalize, states[: 2 if self.time_gap else 1]))
        actions = None if steps.latent is None else policy.env.actions.encode(steps.action)
        guesses: Any = self.network(policy).apply({"params": params}, states, actions)
        if steps.latent is not None:
            return jnp.square(guesses - steps.latent).mean(axis=-1)
        return -jnp.diagonal(log_softmax(guesses), axis1=-2, axis2=-1)  # column g is gene g's


def look_back(window: Trajectory, past: Array) -> tuple[Array, Array]:
    """For each step, the observation from n steps before, or its episode's first if that is later.

    `past`, [environments, genes, n, features], holds the last n observations before the window.
    Also returns the same for the next window.
    """
    steps = past.shape[2]
    observations = jnp.concatenate([jnp.moveaxis(past, 2, 0), window.observation])
    times = jnp.arange(len(window.time))[:, None, None] + steps - jnp.minimum(window.time, steps)
    earlier = jnp.take_along_axis(observations, times[..., None], axis=0)
    return earlier, jnp.moveaxis(observations[-steps:], 0, 2)
