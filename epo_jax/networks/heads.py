"""The actor and the critic: a torso, perhaps a recurrent layer, and a linear head.

Both take observations of shape [..., genes, features] and genes of shape [genes, gene size].
With `genes=None` they take any batch of observations, and have no gene layers.
"""

import math
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from epo_jax.networks.config import Network
from epo_jax.networks.layers import Dense
from epo_jax.networks.recurrent import RecurrentInput, RecurrentLayer
from epo_jax.networks.torsos import Torso
from epo_jax.ops import distributions

Head = Literal["categorical", "choices", "gaussian", "beta"]

_DISTRIBUTIONS: dict[str, Any] = {
    "categorical": distributions.Categorical,
    "choices": distributions.MultiCategorical,
    "gaussian": distributions.Gaussian,
    "beta": distributions.Beta,
}

# Without a reward the entropy bonus would widen a Gaussian for ever. Actions span 2.
_LOG_DEVIATIONS = math.log(1e-4), math.log(2.0)
FIRST_LOG_DEVIATION = -0.5


class NetworkOutput(NamedTuple):
    """All that one pass through a network gives."""

    output: Any = None
    hidden: Any = None  # the torso's
    states: Array | None = None  # the recurrent layer's, after each step


class Actor(nn.Module):
    """A distribution over `actions` choices, or over that many numbers in [−1, 1].

    For the head "choices", `actions` lists the number of choices in each part of an action.

    >>> import jax
    >>> actor = Actor(Network(), head="categorical", actions=3)
    >>> observations, genes = jnp.ones((5, 8, 4)), jnp.ones((8, 32))
    >>> params = actor.init(jax.random.key(0), observations, genes)
    >>> actor.apply(params, observations, genes).sample(jax.random.key(1)).shape
    (5, 8)
    """

    network: Network
    head: Head
    actions: Any
    own_noise: bool = False  # whether each gene has a Gaussian deviation of its own

    def __call__(
        self,
        observations: Array,
        genes: Array | None = None,
        recurrent: RecurrentInput | None = None,
        temperature: ArrayLike = 1.0,
    ) -> distributions.Distribution:
        return self.run(observations, genes, recurrent, temperature).output

    @nn.compact
    def run(
        self,
        observations: Array,
        genes: Array | None,
        recurrent: RecurrentInput | None,
        temperature: Any,
    ) -> NetworkOutput:
        shape = self._noise_shape()
        if self.head == "beta":
            shape = (*shape, 2)  # a mean and a concentration
        outputs, hidden, states = _run(self.network, observations, genes, recurrent, shape)
        if self.head == "choices":
            exists = np.arange(shape[1]) < np.array(self.actions)[:, None]
            outputs = jnp.where(exists, outputs, -1e30)
        if self.head == "gaussian":
            start = nn.initializers.constant(FIRST_LOG_DEVIATION, jnp.float32)
            each = outputs.shape[-2:] if self.own_noise else shape
            log_deviation = self.param("log_deviation", start, each)
            outputs = jnp.stack(jnp.broadcast_arrays(outputs, log_deviation), axis=-1)
        return NetworkOutput(_DISTRIBUTIONS[self.head](outputs, temperature), hidden, states)

    @nn.nowrap
    def noise(self, key: Array, count: int, batch: tuple[int, ...]) -> Array:
        """The randomness of `count` batches of actions, for `Distribution.from_noise`."""
        return _DISTRIBUTIONS[self.head].noise(key, count, batch + self._noise_shape())

    @nn.nowrap
    def _noise_shape(self) -> tuple[int, ...]:
        return (len(self.actions), max(self.actions)) if self.head == "choices" else (self.actions,)


def bound_deviation(params: dict[str, Any]) -> dict[str, Any]:
    """An actor's parameters, with any Gaussian's deviation brought back within its bounds."""
    if "log_deviation" not in params:
        return params
    return params | {"log_deviation": jnp.clip(params["log_deviation"], *_LOG_DEVIATIONS)}


class Critic(nn.Module):
    """HL-Gauss logits over `bins`, or with one bin a plain number. `ValueRange` reads both.

    >>> import jax
    >>> critic, observations = Critic(Network(torso="mlp"), bins=51), jnp.ones((5, 4))
    >>> critic.apply(critic.init(jax.random.key(0), observations), observations).shape
    (5, 51)
    """

    network: Network
    bins: int

    def __call__(
        self,
        observations: Array,
        genes: Array | None = None,
        recurrent: RecurrentInput | None = None,
    ) -> Array:
        return self.run(observations, genes, recurrent).output

    @nn.compact
    def run(
        self, observations: Array, genes: Array | None, recurrent: RecurrentInput | None
    ) -> NetworkOutput:
        return _run(self.network, observations, genes, recurrent, (self.bins,))


def _run(
    network: Network,
    observations: Array,
    genes: Array | None,
    recurrent: RecurrentInput | None,
    shape: tuple[int, ...],
) -> NetworkOutput:
    x = hidden = Torso(network, name="torso")(observations, genes)
    states = None
    if network.memory:
        if recurrent is None:
            raise ValueError(f"A network with memory={network.memory!r} needs `recurrent`.")
        x, states = RecurrentLayer(network, name="memory")(hidden, recurrent)
    residual = network.torso == "lime"
    # Small weights: the first policy is near uniform, and the first critic near constant.
    head = Dense(
        math.prod(shape), 0.02, bias=not residual, normed=residual, dtype=network.dtype, name="head"
    )
    return NetworkOutput(head(x).reshape(x.shape[:-1] + shape), hidden, states)
