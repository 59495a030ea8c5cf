"""The network that tells genes apart by where they go."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.networks.layers import Dense, silu, zeros
from epo_jax.ops.linalg import log_softmax

_RANK = 16


class ActionEmbedding(nn.Module):
    """A unit-variance vector for each one-hot choice, or a dense layer over continuous actions."""

    features: int
    discrete: bool

    @nn.compact
    def __call__(self, actions: Array) -> Array:
        gain = math.sqrt(3 * actions.shape[-1]) if self.discrete else 1.0
        return Dense(self.features, gain, bias=not self.discrete, name="dense")(actions)


class Discriminator(nn.Module):
    """One or two states, and perhaps the action between them, to `outputs` numbers.

    Each layer passes on an attention-weighted sum of all layers' outputs (arXiv 2603.15031).
    """

    outputs: int
    width: int
    depth: int
    discrete: bool

    @nn.compact
    def __call__(self, states: list[Array], actions: Array | None = None) -> Array:
        parts = list(map(Dense(self.width, name="state"), states))
        if actions is not None:
            parts.append(ActionEmbedding(self.width, self.discrete, name="action")(actions))
        x = Dense(self.width, name="input")(jnp.concatenate(parts, axis=-1))
        by_age = self.param("age_bias", zeros, (self.depth + 1,))
        history, standard = [x], [_standardize(x)]  # all norms of one output share this work
        for layer in range(self.depth):
            change = _standardize(Dense(self.width, name=f"layer_{layer}")(x))
            history.append(x + silu(change * self._gain(f"layer_norm_{layer}")))
            standard.append(_standardize(history[-1]))
            query = self._query(history[-1], standard[-1], layer) * self._gain(f"key_norm_{layer}")
            scores = jnp.stack([(query * key).sum(axis=-1) for key in standard], axis=-1)
            scores = scores / math.sqrt(self.width) + by_age[layer + 1 :: -1]
            last = layer + 1 == self.depth
            shares = nn.sigmoid(scores) if last else jnp.exp(log_softmax(scores))
            first, *rest = (shares[..., i, None] * output for i, output in enumerate(history))
            x = sum(rest, first)
        return Dense(self.outputs, name="head")(_standardize(x) * self._gain("final_norm"))

    def _query(self, x: Array, standard: Array, layer: int) -> Array:
        change = standard * self._gain(f"down_norm_{layer}")
        low_rank = self.width > _RANK
        if low_rank:
            change = silu(Dense(_RANK, bias=False, name=f"down_{layer}")(change))
        change = Dense(self.width, gain=0, bias=not low_rank, name=f"up_{layer}")(change)
        return _standardize(x + change) * self._gain(f"query_norm_{layer}")

    def _gain(self, name: str) -> Array:
        return 1 + self.param(name, zeros, (self.width,))


def _standardize(x: Array) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + 1e-5)
