"""The actor and the critic: a torso, perhaps a recurrent layer, and a linear head.

Both take observations of shape [..., genes, features] and genes of shape [genes, gene size].
With `genes=None` they take any batch of observations, and have no gene layers.
"""

import math
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from epo_jax.networks.config import Network
from epo_jax.networks.layers import Dense
from epo_jax.networks.recurrent import RecurrentInput, RecurrentLayer
from epo_jax.networks.torsos import Torso
from epo_jax.ops import distributions
from epo_jax.ops.mixed import MIXED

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
_NEVER = -1e30  # the logit of a value that cannot be chosen


class NetworkOutput(NamedTuple):
    """All that one pass through a network gives."""

    output: Any = None
    hidden: Any = None  # the torso's
    states: Array | None = None  # the recurrent layer's, after each step
    encoded: Any = None  # the features from its encoder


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
    choices: tuple[int, ...] = ()  # of the discrete parts that go before a continuous head's

    def __call__(
        self,
        observations: Array,
        genes: Array | None = None,
        recurrent: RecurrentInput | None = None,
        temperature: ArrayLike = 1.0,
        mask: Array | None = None,
    ) -> distributions.Distribution:
        """`mask` is true for each legal value of each choice, in a row."""
        return self.run(observations, genes, recurrent, temperature, mask).output

    @nn.compact
    def run(
        self,
        observations: Array,
        genes: Array | None,
        recurrent: RecurrentInput | None,
        temperature: Any,
        mask: Array | None = None,
    ) -> NetworkOutput:
        found = run_network(self.network, observations, genes, recurrent, self.outputs)
        log_deviation = self.gaussian_noise(found.output.shape[:-1])
        return found._replace(
            output=self.distribution(found.output, log_deviation, temperature, mask)
        )

    @property
    def outputs(self) -> int:
        """The numbers that make one distribution."""
        return sum(map(math.prod, self._shapes().values()))

    @nn.nowrap
    def gaussian_noise(self, batch: tuple[int, ...]) -> Array | None:
        """The parameter that is a Gaussian's log deviation."""
        if self.head != "gaussian":
            return None
        start = nn.initializers.constant(FIRST_LOG_DEVIATION, jnp.float32)
        shape = (batch[-1], self.actions) if self.own_noise else (self.actions,)
        return self.param("log_deviation", start, shape)

    @nn.nowrap
    def distribution(
        self, outputs: Array, log_deviation: Array | None, temperature: Any, mask: Array | None
    ) -> distributions.Distribution:
        shapes, batch = self._shapes(), outputs.shape[:-1]
        pieces = jax.lax.split(outputs, list(map(math.prod, shapes.values())), axis=len(batch))
        parts = {
            name: x.reshape(batch + shapes[name]) for name, x in zip(shapes, pieces, strict=True)
        }
        if self.head == "categorical":
            logits = parts["logits"] if mask is None else _only_legal(parts["logits"], mask)
            return distributions.Categorical(logits, temperature)
        if self.head == "choices":
            return _choices(self.actions, parts["logits"], mask, temperature)
        numbers, kind = parts["numbers"], _DISTRIBUTIONS[self.head]
        if log_deviation is not None:
            numbers = jnp.stack(jnp.broadcast_arrays(numbers, log_deviation), axis=-1)
        if not self.choices:
            return kind(numbers, temperature)
        chosen = _choices(self.choices, parts["logits"], mask, temperature)
        return MIXED[kind](chosen, numbers, parts["shifts"], temperature)

    @nn.nowrap
    def noise(self, key: Array, count: int, batch: tuple[int, ...]) -> Any:
        """The randomness of `count` batches of actions, for `Distribution.from_noise`."""
        kind, shapes = _DISTRIBUTIONS[self.head], self._shapes()
        if self.choices:
            return MIXED[kind].noise(key, count, batch + shapes["shifts"])
        return kind.noise(key, count, batch + shapes.get("logits", (self.actions,)))

    @nn.nowrap
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of what the last layer gives."""
        if self.head == "categorical":
            return {"logits": (self.actions,)}
        if self.head == "choices":
            return {"logits": (len(self.actions), max(self.actions))}
        # A Beta has a mean and a concentration.
        numbers = (self.actions, 2) if self.head == "beta" else (self.actions,)
        if not self.choices:
            return {"numbers": numbers}
        logits = len(self.choices), max(self.choices)
        return {"logits": logits, "numbers": numbers, "shifts": (*logits, self.actions)}


def _choices(
    counts: tuple[int, ...], logits: Array, mask: Array | None, temperature: Any
) -> distributions.MultiCategorical:
    """From logits [..., parts, most choices], of which a part with fewer uses the first."""
    values = np.arange(max(counts))
    exists = values < np.array(counts)[:, None]
    if mask is not None:
        places = np.cumsum([0, *counts[:-1]])[:, None] + values
        logits = _only_legal(logits, mask[..., places * exists] & exists)
    return distributions.MultiCategorical(jnp.where(exists, logits, _NEVER), temperature)


def _only_legal(logits: Array, legal: Array) -> Array:
    """Where nothing is legal, the environment gets whatever the network likes."""
    return jnp.where(legal | ~legal.any(axis=-1, keepdims=True), logits, _NEVER)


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
        return run_network(self.network, observations, genes, recurrent, self.bins)


class TwinCritic(Critic):
    """Two Q networks, with a bin for each action: [..., 2, actions]."""

    @nn.compact
    def run(
        self, observations: Array, genes: Array | None, recurrent: RecurrentInput | None
    ) -> NetworkOutput:
        twins = [Critic(self.network, self.bins, name=f"q_{index}") for index in range(2)]
        return NetworkOutput(jnp.stack([twin(observations, genes) for twin in twins], axis=-2))


def run_network(
    network: Network,
    observations: Array,
    genes: Array | None,
    recurrent: RecurrentInput | None,
    size: int,
) -> NetworkOutput:
    """Make the calling module's layers, with a head of `size` outputs."""
    x = hidden = Torso(network, name="torso")(observations, genes)
    states = None
    if network.memory:
        if recurrent is None:
            raise ValueError(f"A network with memory={network.memory!r} needs `recurrent`.")
        x, states = RecurrentLayer(network, name="memory")(hidden, recurrent)
    residual = network.torso == "lime"
    # Small weights: the first policy is near uniform, and the first critic near constant.
    head = Dense(size, 0.02, bias=not residual, normed=residual, dtype=network.dtype, name="head")
    return NetworkOutput(head(x), hidden, states)
