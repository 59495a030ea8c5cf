"""Action distributions from an actor's outputs. Continuous actions live on [−1, 1]."""

import abc
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import digamma, gammaln
from jax.typing import ArrayLike

from epo_jax.ops.autodiff import linear_map
from epo_jax.ops.linalg import log_softmax, row_sum
from epo_jax.ops.randomness import noise

_HALF_LOG_TAU = math.log(2 * math.pi) / 2
_EDGE = 5e-6  # how near a Beta's mean or sample may come to 0 and 1


class Distribution(abc.ABC):
    """A pytree of distributions. Log-probability and entropy sum over an action's parts."""

    def __init_subclass__(cls) -> None:
        def flatten(self: Distribution) -> tuple[Iterable[Any], tuple[str, ...]]:
            return vars(self).values(), tuple(vars(self))

        def unflatten(names: tuple[str, ...], arrays: Iterable[Any]) -> Distribution:
            self = object.__new__(cls)
            vars(self).update(zip(names, arrays, strict=True))
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the noise for one sample."""
        return jax.tree.leaves(self)[0].shape

    def sample(self, key: Array) -> Array:
        return self.from_noise(jax.tree.map(lambda x: x[0], self.noise(key, 1, self.shape)))

    @staticmethod
    @abc.abstractmethod
    def noise(key: Array, count: int, shape: tuple[int, ...]) -> Array:
        """The randomness of `count` samples, so that a loop can draw it all before it starts."""

    @abc.abstractmethod
    def from_noise(self, drawn: Array) -> Array: ...

    @abc.abstractmethod
    def greedy(self) -> Array: ...

    @abc.abstractmethod
    def log_prob(self, actions: Array) -> Array: ...

    @abc.abstractmethod
    def entropy(self) -> Array: ...


class Categorical(Distribution):
    """softmax(logits / temperature).

    >>> int(Categorical(jnp.array([0.0, 2.0, 1.0])).greedy())
    1
    """

    def __init__(self, outputs: Array, temperature: ArrayLike = 1.0) -> None:
        self._logits = outputs / temperature
        self.log_probs = log_softmax(self._logits)

    @property
    def probs(self) -> Array:
        return jnp.exp(self.log_probs)

    @staticmethod
    def noise(key: Array, count: int, shape: tuple[int, ...]) -> Array:
        return noise(jax.random.gumbel, key, (count, *shape))

    def from_noise(self, drawn: Array) -> Array:
        return jnp.argmax(self._logits + drawn, axis=-1)

    def greedy(self) -> Array:
        return jnp.argmax(self._logits, axis=-1)

    def log_prob(self, actions: Array) -> Array:
        chosen = jnp.asarray(actions)[..., None] == jnp.arange(self.shape[-1])
        return row_sum(jnp.where(chosen, self.log_probs, 0.0))

    def entropy(self) -> Array:
        probs = self.probs
        return -row_sum(probs * jnp.where(probs > 0, self.log_probs, 0.0))


class MultiCategorical(Categorical):
    """Independent choices. Logits are [..., parts, choices], with −1e30 where a part has fewer.

    >>> MultiCategorical(jnp.array([[0.0, 1.0], [0.0, -1e30]])).greedy().tolist()
    [1, 0]
    """

    def log_prob(self, actions: Array) -> Array:
        return row_sum(super().log_prob(actions))

    def entropy(self) -> Array:
        return row_sum(super().entropy())


class Gaussian(Distribution):
    """Outputs are [..., actions, (mean, log deviation)]. Temperature scales the variance.

    >>> Gaussian(jnp.array([[0.5, 0.0]])).greedy().tolist()
    [0.5]
    """

    def __init__(self, outputs: Array, temperature: ArrayLike = 1.0) -> None:
        import distrax  # here, since it adds half a second to every start

        deviation = jnp.exp(outputs[..., 1]) * jnp.sqrt(temperature)
        self._base = distrax.Normal(outputs[..., 0], deviation)

    @staticmethod
    def noise(key: Array, count: int, shape: tuple[int, ...]) -> Array:
        return noise(jax.random.normal, key, (count, *shape))

    def from_noise(self, drawn: Array) -> Array:
        return self._base.loc + self._base.scale * drawn

    def greedy(self) -> Array:
        return self._base.loc

    def log_prob(self, actions: Array) -> Array:
        return row_sum(self._base.log_prob(actions))

    def entropy(self) -> Array:
        return row_sum(self._base.entropy())


class Beta(Distribution):
    """A unimodal Beta. Outputs are [..., actions, (mean, concentration)], before squashing.

    Temperature divides the concentration. The greedy action is the mean.

    >>> [round(float(x[0]), 3) for x in Beta(jnp.zeros((1, 2))).shape_parameters()]
    [6.0, 6.0]
    """

    def __init__(self, outputs: Array, temperature: ArrayLike = 1.0) -> None:
        mean = _clip_forward((_leaky_tanh(outputs[..., 0]) + 1) / 2, _EDGE)
        concentration = jax.nn.softplus(outputs[..., 1] + math.log(math.expm1(10))) / temperature
        # Keep α and β above 1: by more concentration, up to 50, and past that by moving the mean.
        concentration += stop_gradient(jnp.minimum(1 / jnp.minimum(mean, 1 - mean), 50))
        self._mean = _clip_forward(mean, jnp.minimum((1 + 1e-5) / concentration, 0.5))
        self._concentration = concentration

    def shape_parameters(self) -> tuple[Array, Array]:
        """α and β."""
        return self._mean * self._concentration, (1 - self._mean) * self._concentration

    @staticmethod
    def noise(key: Array, count: int, shape: tuple[int, ...]) -> Array:
        return jax.random.split(key, count)  # rejection sampling cannot draw ahead

    def from_noise(self, drawn: Array) -> Array:
        alpha, beta = self.shape_parameters()
        unit = jax.random.beta(drawn, alpha.ravel(), beta.ravel(), dtype=alpha.dtype)
        unit = unit.reshape(alpha.shape)
        return 2 * jnp.clip(unit, _EDGE, 1 - _EDGE) - 1

    def greedy(self) -> Array:
        return 2 * self._mean - 1

    # The textbook formulas subtract log-gammas that grow with the concentration, and lose every
    # float32 digit at low temperatures. Here Stirling's leading terms are cancelled by hand.

    def log_prob(self, actions: Array) -> Array:
        x = jnp.clip((actions + 1) / 2, _EDGE, 1 - _EDGE)
        mean, total = self._mean, self._concentration
        alpha, beta = self.shape_parameters()
        density = (
            (alpha - 1) * _log_quotient(x, mean, x - mean)
            + (beta - 1) * _log_quotient(1 - x, 1 - mean, mean - x)
            - _log_spread(mean, total)
        )
        return (density - math.log(2)).sum(axis=-1)

    def entropy(self) -> Array:
        # The bonus should widen the distribution, not pull its mean to the middle.
        mean, total = stop_gradient(self._mean), self._concentration
        alpha, beta = mean * total, (1 - mean) * total
        entropy = (
            _log_spread(mean, total)
            + (alpha - 1) * _log_minus_digamma(alpha)
            + (beta - 1) * _log_minus_digamma(beta)
            - (total - 2) * _log_minus_digamma(total)
        )
        return (entropy + math.log(2)).sum(axis=-1)


def _log_quotient(top: Array, bottom: Array, difference: Array) -> Array:
    """ln(top / bottom), exact near 1 as well as near 0."""
    near = top > bottom / 2
    close = jnp.log1p(jnp.where(near, difference / bottom, 0.0))
    return jnp.where(near, close, jnp.log(top / bottom))


def _log_spread(mean: Array, total: Array) -> Array:
    """Minus the log-density, at its mean, of the Beta with that mean and α + β = total."""
    remainder = _stirling(mean * total) + _stirling((1 - mean) * total) - _stirling(total)
    return _HALF_LOG_TAU + jnp.log(mean * (1 - mean) / total) / 2 + remainder


def _stirling(x: Array) -> Array:
    """ln Γ(x) less Stirling's approximation of it."""
    small, r = jnp.minimum(x, 5.0), 1 / x**2
    direct = gammaln(small) - (small - 0.5) * jnp.log(small) + small - _HALF_LOG_TAU
    return jnp.where(x < 4, direct, (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / x)


def _log_minus_digamma(x: Array) -> Array:
    small, r = jnp.minimum(x, 5.0), 1 / x**2
    series = 1 / (2 * x) + r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
    return jnp.where(x < 4, jnp.log(small) - digamma(small), series)


def _clip_forward(x: Array, margin: ArrayLike) -> Array:
    """Clip to [margin, 1 − margin], and pass the gradient through as if unclipped."""
    return x - stop_gradient(x) + stop_gradient(jnp.clip(x, margin, 1 - margin))


@jax.custom_jvp
def _leaky_tanh(x: Array) -> Array:
    """tanh. In reverse mode its slope is at least 0.1 for a gradient that leaves saturation."""
    return jnp.tanh(x)


@_leaky_tanh.defjvp
def _leaky_tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def leaky(gradient: Array, y: Array) -> Array:
        slope = 1 - y**2
        return gradient * jnp.where(gradient * y > 0, 0.9 * slope + 0.1, slope)

    y = jnp.tanh(primals[0])
    return y, linear_map(lambda tangent, y: tangent * (1 - y**2), leaky, tangents[0], y)
