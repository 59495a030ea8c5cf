"""The optimiser of one group of weights."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

_MANY_WEIGHTS = 2**16
_NOT_HIDDEN = ("head", "log_deviation", "gene_offset", "gene_mapping", "film")


def make_optimizer(
    chosen: Any, rate: ArrayLike, decay: ArrayLike, max_norm: ArrayLike | None = None
) -> optax.GradientTransformation:
    """AdamW or the one that the user has `chosen`, after clipping the gradient's norm."""
    clip = optax.identity() if max_norm is None else optax.clip_by_global_norm(max_norm)
    if chosen is None:
        return _on_one_vector(optax.chain(clip, optax.adamw(rate, weight_decay=decay)))
    return optax.chain(clip, chosen(rate) if callable(chosen) else chosen)


def muon(rate: ArrayLike, decay: ArrayLike) -> optax.GradientTransformation:
    """Muon for hidden layers' matrices, sized as in arXiv 2502.16982, and AdamW for the rest."""

    def axes(path: Any, x: Array) -> Any:
        if x.ndim < 2 or any(getattr(step, "key", None) in _NOT_HIDDEN for step in path):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    return optax.contrib.muon(
        rate,
        beta=0.9,
        weight_decay=decay,
        adam_weight_decay=decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda weights: jax.tree.map_with_path(axes, weights),
    )


def gradient_norms(gradients: dict[str, Any], flat: bool = False) -> dict[str, Array]:
    """As metrics. Where they are computed as clipping does, `flat` for AdamW, they cost nothing."""

    def norm(group: Any) -> Array:
        return optax.tree.norm(_ravel_like(ravel_pytree(group)[0], group) if flat else group)

    return {f"gradient_norm/{name}": norm(x).astype(jnp.float32) for name, x in gradients.items()}


def _on_one_vector(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """As `optax.flatten`: a few kernels to compile and launch, and not a few for every layer."""

    def init(weights: Any) -> Any:
        return inner.init(ravel_pytree(weights)[0])

    def update(gradients: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        vector, unravel = ravel_pytree(weights)
        change, state = inner.update(_ravel_like(vector, gradients), state, vector)
        return unravel(change), state

    return optax.GradientTransformation(init, update)


def _ravel_like(vector: Array, gradients: Any) -> Array:
    if len(vector) < _MANY_WEIGHTS:
        return ravel_pytree(gradients)[0]
    # A CPU would fuse the kernels' transpositions into one concatenation, which is far slower.
    # Over zeros, the first write would become a padding, which can take longer than all the rest.
    flat, start = vector, 0
    for x in jax.tree.leaves(gradients):
        flat = jax.lax.dynamic_update_slice(flat, x.ravel().astype(flat.dtype), (start,))
        start += x.size
    return flat
