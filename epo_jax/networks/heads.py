"""The actor and the critic: a torso under a linear head.

Both take observations of shape [..., genes, features] and genes of shape [genes, gene size].
With `genes=None` they take any batch of observations, and have no gene layers.
"""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from epo_jax.networks.config import Network
from epo_jax.networks.layers import Dense
from epo_jax.networks.torsos import Torso
from epo_jax.ops import distributions

Head = Literal["categorical", "gaussian", "beta"]

_DISTRIBUTIONS = {
    "categorical": distributions.Categorical,
    "gaussian": distributions.Gaussian,
    "beta": distributions.Beta,
}


class Actor(nn.Module):
    """A distribution over `actions` choices, or over that many numbers in [−1, 1].

    >>> import jax
    >>> actor = Actor(Network(), head="categorical", actions=3)
    >>> observations, genes = jnp.ones((5, 8, 4)), jnp.ones((8, 32))
    >>> params = actor.init(jax.random.key(0), observations, genes)
    >>> actor.apply(params, observations, genes).sample(jax.random.key(1)).shape
    (5, 8)
    """

    network: Network
    head: Head
    actions: int

    @nn.compact
    def __call__(
        self, observations: Array, genes: Array | None = None, temperature: ArrayLike = 1.0
    ) -> distributions.Distribution:
        hidden = Torso(self.network, name="torso")(observations, genes)
        shape = (self.actions, 2) if self.head == "beta" else (self.actions,)
        outputs = _project(self.network, hidden, observations.shape[:-1], shape)
        if self.head == "gaussian":
            log_deviation = self.param("log_deviation", nn.initializers.constant(-0.5), shape)
            outputs = jnp.stack(jnp.broadcast_arrays(outputs, log_deviation), axis=-1)
        return _DISTRIBUTIONS[self.head](outputs, temperature)


class Critic(nn.Module):
    """HL-Gauss logits over `bins`, or with one bin a plain number. `ValueRange` reads both.

    >>> import jax
    >>> critic, observations = Critic(Network(torso="mlp"), bins=51), jnp.ones((5, 4))
    >>> critic.apply(critic.init(jax.random.key(0), observations), observations).shape
    (5, 51)
    """

    network: Network
    bins: int

    @nn.compact
    def __call__(self, observations: Array, genes: Array | None = None) -> Array:
        hidden = Torso(self.network, name="torso")(observations, genes)
        return _project(self.network, hidden, observations.shape[:-1], (self.bins,))


def _project(
    network: Network, hidden: Array, batch: tuple[int, ...], shape: tuple[int, ...]
) -> Array:
    residual = network.torso == "lime"
    # Small weights: the first policy is near uniform, and the first critic near constant.
    head = Dense(math.prod(shape), gain=0.02, bias=not residual, normed=residual, name="head")
    return head(hidden).reshape(batch + shape)
