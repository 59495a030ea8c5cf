"""The settings of one network."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn

from epo_jax.fingerprints import content
from epo_jax.settings import AUTO, ConfigError, Count, Layers, Settings


class Network(Settings):
    """The shape of the actor or of the critic.

    >>> Network(width=(512, 256, 128)).widths, Network(width=32).widths
    ((512, 256, 128), (32, 32))
    """

    torso: Literal["lime", "mlp"] | nn.Module = "mlp"
    """Dense layers, residual blocks that each read a mix of earlier ones, or your flax module."""
    width: Count | tuple[Count, ...] = 64
    """Features in each layer: one number for all of them, or one for each."""
    depth: Layers = 2
    """Residual blocks, or hidden layers. A list of widths sets it by its length."""
    activation: Literal["silu", "tanh", "relu", "elu", "gelu"] | None = None
    """The torso's nonlinearity. None is SiLU in a torso with norms, and else tanh."""
    layer_norm: bool = AUTO
    """Whether each layer of an "mlp" is scaled to a mean square of 1 before its activation."""
    conditioning: Literal["film", "add", "concat"] | None = None
    """A gene scales and shifts every layer, adds to the first, or joins the input.

    None is "film" for a pool on a "lime" torso, "concat" for your own torso, and else "add".
    """
    encoder: Literal["conv"] | nn.Module | None = None
    """Under the torso: convolutions for pictures, or your flax module for raw observations."""
    latents: Count | None = None
    """Features that a linear layer makes of the encoder's. None has no such layer."""
    reads: tuple[str, ...] | None = None
    """The observation's keys that it reads. None is all, less "privileged_state" for an actor."""
    memory: Literal["gru", "lstm"] | None = None
    """A recurrent layer over the torso, which also reads the previous action and reward."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """What matrix products round their factors to. Weights, sums and losses stay float32."""

    def __post_init__(self) -> None:
        for name, value in (("torso", self.torso), ("encoder", self.encoder)):
            if callable(value) and not isinstance(value, nn.Module):
                raise ConfigError(
                    f"{name}={value!r} must be an instance of a flax.linen module, such as "
                    "nn.Sequential([nn.Dense(64), nn.relu])."
                )
        if isinstance(self.reads, str):
            raise ConfigError(f"reads={self.reads!r} must be a list, such as [{self.reads!r}].")
        super().__post_init__()
        if isinstance(self.torso, nn.Module):
            self._check_user_torso()
        if self.latents is not None and self.encoder is None:
            raise ConfigError(
                f"latents={self.latents} needs an encoder. encoder='conv' would work."
            )
        if self.layer_norm and self.torso == "lime":
            raise ConfigError("torso='lime' has norms of its own. layer_norm=False would work.")
        if isinstance(self.width, tuple):
            self._check_widths(self.width)

    @property
    def widths(self) -> tuple[int, ...]:
        """Of each layer. A recurrent layer is as wide as the last."""
        return self.width if isinstance(self.width, tuple) else (self.width,) * self.depth

    @property
    def has_modules(self) -> bool:
        return isinstance(self.torso, nn.Module) or isinstance(self.encoder, nn.Module)

    def with_encoder(self, latents: int | None, encoder: Any = "conv") -> "Network":
        """With each of these two, unless it has its own."""
        encoder = encoder if self.encoder is None else self.encoder
        return dataclasses.replace(self, encoder=encoder, latents=self.latents or latents)

    # A module can hold lists and arrays, which neither hash nor compare as values.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Network) and content(self) == content(other)

    def __hash__(self) -> int:
        return hash(content(self))

    def _check_user_torso(self) -> None:
        ignored = {
            "width": isinstance(self.width, tuple) or (self.width != 64 and not self.memory),
            "depth": self.depth != Network.depth,
            "activation": self.activation is not None,
            "layer_norm": self.layer_norm,
            "conditioning": self.conditioning not in (None, "concat"),
        }
        for name in filter(ignored.get, ignored):
            raise ConfigError(
                f"{name}={getattr(self, name)!r} cannot reach your own torso. Leave it out."
            )

    def _check_widths(self, widths: tuple[int, ...]) -> None:
        if len(widths) > 256:
            raise ConfigError(f"width lists {len(widths)} layers. From 1 to 256 would work.")
        if self.depth not in (Network.depth, len(widths)):
            raise ConfigError(
                f"depth={self.depth} does not fit the {len(widths)} layers of width={widths}. "
                "Leave depth out."
            )
        if self.torso == "lime" and len(set(widths)) > 1:
            raise ConfigError(
                f"width={widths} must be the same for all blocks of torso='lime', which add their "
                "outputs. torso='mlp' would work."
            )
