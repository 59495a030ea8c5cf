"""What the algorithms' configs, plans and metrics have in common."""

import dataclasses
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from epo_jax.envs import Environment, EnvSettings
from epo_jax.envs.spaces import Continuous
from epo_jax.networks import Network
from epo_jax.ops.statistics import all_finite
from epo_jax.settings import ConfigError, NonNegative, Positive, is_tracer

DEVICE_AXIS = "devices"
FAULTS = ("", "an observation", "a reward", "the weights")
"""What the metric `fault` indexes: where a NaN or an infinity first showed."""

Metrics = dict[str, Array]
AnyConfig = TypeVar("AnyConfig", bound="AgentSettings")


class AgentSettings(EnvSettings):
    actor: Network = Network()
    """The actor's shape."""
    continuous_head: Literal["gaussian", "beta"] = "gaussian"
    """The distribution of continuous actions."""
    normalize_observations: bool = True
    """Whether networks see observations less their running mean, over their deviation."""
    observation_clip: Positive = 5.0
    """The bound on a normalised observation."""
    optimizer: Any = None
    """In place of AdamW: an optax optimiser, or a function from a learning rate to one."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer is None:
            return
        if not callable(self.optimizer) and not hasattr(self.optimizer, "update"):
            raise ConfigError(
                f"optimizer={self.optimizer!r} must be an optax optimiser or a function that "
                "makes one, such as optax.lion."
            )
        if not is_tracer(self.weight_decay) and np.any(self.weight_decay):
            raise ConfigError(
                f"weight_decay={self.weight_decay} is AdamW's, which `optimizer` replaces. Give "
                "the decay to your optimiser, and use weight_decay=0."
            )


class BasePlan(struct.PyTreeNode):
    """What a generation needs besides its state. Runs with equal static parts share a program."""

    config: Any
    env: Environment
    generations: Array
    devices: int = struct.field(pytree_node=False)
    # Digests of the user's functions, which compare by identity and so hide their edits.
    code: tuple[str, ...] = struct.field(pytree_node=False, default=(), kw_only=True)

    @property
    def axis(self) -> str | None:
        return DEVICE_AXIS if self.devices > 1 else None

    @property
    def steps_per_generation(self) -> int | None:
        """None if it varies."""
        return None


def canonicalize(config: AnyConfig, **resolved: Any) -> AnyConfig:
    """The config with float32 leaves and no environment, so that equal runs compile once."""
    config = dataclasses.replace(config, env=None, env_kwargs=None, env_params=None, **resolved)
    return jax.tree_util.tree_map_with_path(_scalar, config)


def check_fit(config: AgentSettings, env: Environment, networks: dict[str, Network]) -> None:
    """Refuse networks that cannot serve this environment."""
    image = env.observations.image
    for role, network in networks.items():
        # Many channels over few rows is a stack of frames that comes first.
        if network.encoder and (image is None or image[0] <= 12 < 16 < image[2] == image[1]):
            shapes = ", ".join(str(part.shape) for part in env.observations.parts)
            raise ConfigError(
                f"{role}.encoder='conv' needs one picture, [height, width] or [height, width, "
                f"channels], but observations have the shape {shapes}. encoder=None would work."
            )
    if config.continuous_head != "beta" or not isinstance(env.actions, Continuous):
        return
    with jax.ensure_compile_time_eval():
        if not is_tracer(env.actions) and not env.actions.bounded.all():
            raise ConfigError(
                "continuous_head='beta' needs bounded actions, and the environment's are not. "
                "continuous_head='gaussian' would work."
            )


def weights_of(network: Network, features: int, outputs: int) -> int:
    """About how many a network has."""
    layers = network.depth * (8 if network.torso == "lime" else 1) + 8 * bool(network.memory)
    return network.width * (features + network.width * layers + outputs)


def check_memory(needs: dict[str, float], memory: float) -> None:
    """Refuse settings whose bytes, by name, add up to more than a device has."""
    if sum(needs.values()) > memory:
        name = max(needs, key=needs.__getitem__)
        remedy = "Smaller networks" if name in ("actor", "critic") else "A smaller size"
        raise ConfigError(
            f"{name} needs about {needs[name] / 2**30:,.1f} GiB on each device, which has "
            f"{memory / 2**30:,.1f} for everything. {remedy} would work."
        )


def make_optimizer(
    own: Any, rate: ArrayLike, decay: ArrayLike, max_norm: ArrayLike | None = None
) -> optax.GradientTransformation:
    """AdamW or the user's `own`, after clipping the gradient's norm."""
    clip = optax.identity() if max_norm is None else optax.clip_by_global_norm(max_norm)
    if own is None:
        # On one long vector it is a few kernels to compile and launch, not a few for every layer.
        return optax.flatten(optax.chain(clip, optax.adamw(rate, weight_decay=decay)))
    return optax.chain(clip, own(rate) if callable(own) else own)


def fault(of_environment: Array, weights: Any) -> Array:
    """An index in `FAULTS`: the environment's fault if it has one, or else that of `weights`."""
    return jnp.where((of_environment > 0) | all_finite(weights), of_environment, len(FAULTS) - 1)


def _scalar(path: tuple, value: Array) -> Array | np.float32:
    if np.ndim(value):
        name = jax.tree_util.keystr(path).lstrip(".")
        raise ConfigError(
            f"{name} has shape {value.shape}, but must be one number. For a sweep, call train "
            "under jax.vmap."
        )
    return jnp.asarray(value, jnp.float32) if is_tracer(value) else np.float32(value)
