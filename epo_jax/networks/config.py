"""The settings of one network."""

from typing import Literal

from epo_jax.settings import Count, Layers, Settings


class Network(Settings):
    """The shape of the actor or of the critic."""

    torso: Literal["lime", "mlp"] = "mlp"
    """Residual blocks that each read a learned mix of earlier ones, or plain dense layers."""
    width: Count = 64
    """Features in each layer."""
    depth: Layers = 2
    """Residual blocks, or hidden layers."""
    activation: Literal["silu", "tanh", "relu", "elu", "gelu"] | None = None
    """The torso's nonlinearity. None is SiLU for "lime" and tanh for "mlp"."""
    conditioning: Literal["film", "add", "concat"] | None = None
    """A gene scales and shifts every layer, adds to the first, or joins the input.

    None is "film" for a pool on a "lime" torso, and "add" otherwise.
    """
    encoder: Literal["conv"] | None = None
    """Convolutions under the torso, for observations that are pictures."""
    memory: Literal["gru", "lstm"] | None = None
    """A recurrent layer over the torso, which also reads the previous action and reward."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """What matrix products round their factors to. Weights, sums and losses stay float32."""
