"""The settings of one network."""

from typing import Literal

from epo_jax.settings import Count, Settings


class Network(Settings):
    """The shape of the actor or of the critic."""

    torso: Literal["lime", "mlp"] = "mlp"
    """Residual blocks that each read a learned mix of earlier ones, or plain dense layers."""
    width: Count = 64
    """Features in each layer."""
    depth: Count = 2
    """Residual blocks, or hidden layers."""
    activation: Literal["silu", "tanh", "relu", "elu", "gelu"] | None = None
    """The torso's nonlinearity. None is SiLU for "lime" and tanh for "mlp"."""
    conditioning: Literal["film", "add"] = "film"
    """A gene scales and shifts every layer, or is projected and added to the first."""
