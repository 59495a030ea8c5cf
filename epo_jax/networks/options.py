"""The networks of the option-critic: the actor's and the critic's heads, once for each option."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.networks.heads import Actor, Critic, NetworkOutput, run_network
from epo_jax.networks.recurrent import RecurrentInput
from epo_jax.ops.distributions import Categorical, Distribution


class OptionHeads(NamedTuple):
    policy: Callable[[Array], Distribution]  # π(a | s, o), for one-hot options
    termination: Array  # β(s, o), [..., options]
    choice: Categorical  # π_Ω(o | s)


class OptionActor(Actor):
    """Its output is `OptionHeads`."""

    options: int = 1

    @nn.compact
    def run(
        self,
        observations: Array,
        genes: Array | None,
        recurrent: RecurrentInput | None,
        temperature: Any,
        mask: Array | None = None,
    ) -> NetworkOutput:
        sizes = [self.options * self.outputs, self.options, self.options]
        found = run_network(self.network, observations, genes, recurrent, sum(sizes))
        batch = found.output.shape[:-1]
        policies, termination, choice = jax.lax.split(found.output, sizes, axis=len(batch))
        policies = policies.reshape(*batch, self.options, self.outputs)
        log_deviation = self.gaussian_noise(batch)

        def policy(option: Array) -> Distribution:
            outputs = (option[..., None] * policies).sum(axis=-2)
            return self.distribution(outputs, log_deviation, temperature, mask)

        heads = OptionHeads(policy, jax.nn.sigmoid(termination), Categorical(choice, temperature))
        return found._replace(output=heads)


class OptionValues(Critic):
    """Q(s, o), as [..., options, bins]."""

    options: int = 1

    @nn.compact
    def run(
        self, observations: Array, genes: Array | None, recurrent: RecurrentInput | None
    ) -> NetworkOutput:
        found = run_network(self.network, observations, genes, recurrent, self.options * self.bins)
        shape = *found.output.shape[:-1], self.options, self.bins
        return found._replace(output=jnp.reshape(found.output, shape))
