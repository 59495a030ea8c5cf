"""What the algorithms' configs, checks and metrics have in common."""

import dataclasses
import itertools
import math
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from epo_jax.agents.actor_critic import parts_read
from epo_jax.envs import EnvSettings, Task
from epo_jax.envs.actions import Continuous, Mixed
from epo_jax.envs.observations import Part
from epo_jax.networks import Network
from epo_jax.ops.statistics import all_finite
from epo_jax.settings import AUTO, ConfigError, NonNegative, Positive, is_tracer, suggest

FAULTS = ("", "an observation", "a reward", "the weights")
"""What the metric `fault` indexes: where a NaN or an infinity first showed."""
BYTES_A_WEIGHT = 4 * 9
"""float32, with its gradient, two moments, and the copies that a run keeps."""


class AgentSettings(EnvSettings):
    learns_encoder_alone: ClassVar[bool] = False

    actor: Network = Network()
    """The actor's shape."""
    continuous_head: Literal["gaussian", "beta"] = "gaussian"
    """The distribution of continuous actions."""
    normalize_observations: bool = AUTO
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

    def resolved(self, env: Task | None = None) -> Self:
        """With what a new run would choose for each "auto". `env` saves making it again."""
        config = self.where_auto(
            one_hot_all=True, observation_roles=True, normalize_observations=True
        )
        return dataclasses.replace(config, actor=self.actor.where_auto(layer_norm=False))


def canonicalize[AnyConfig: AgentSettings](config: AnyConfig, **resolved: Any) -> AnyConfig:
    """The config with float32 leaves and no environment, so that equal runs compile once."""
    config = dataclasses.replace(
        config, env=None, env_kwargs=None, env_params=None, env_processes=None, **resolved
    )
    return jax.tree_util.tree_map_with_path(_scalar, config)


def check_fit(config: AgentSettings, env: Task, networks: dict[str, Network]) -> None:
    """Refuse networks that cannot serve this environment."""
    keys = list(dict.fromkeys(str(part.key) for part in env.observations.parts if part.path))
    for role, network in networks.items():
        for key in set(network.reads or ()) - set(keys):
            raise ConfigError(
                f"{role}.reads has {key!r}, which observations lack. {suggest(key, keys)}"
            )
        reads = parts_read(network, role, env.observations)
        if not reads.parts:
            raise ConfigError(f"Observations have no key that the {role} reads. Name one in reads.")
        if network.encoder == "conv" and not reads.pictures.parts:
            shapes = ", ".join(str(part.shape) for part in reads.parts)
            raise ConfigError(
                f"{role}.encoder='conv' needs a picture, such as [height, width, channels], but "
                f"what it reads has the shape {shapes}. encoder=None would work."
            )
    if config.continuous_head != "beta" or not isinstance(env.actions, Continuous | Mixed):
        return
    with jax.ensure_compile_time_eval():
        if not is_tracer(env.actions) and not env.actions.bounded.all():
            raise ConfigError(
                "continuous_head='beta' needs bounded actions, and the environment's are not. "
                "continuous_head='gaussian' would work."
            )


def check_spaces(name: str, trained_on: Task, env: Task) -> None:
    def in_words(task: Task) -> str:  # without bounds, which parameters may move
        parts = ", ".join(
            f"{'/'.join(map(str, part.path))}{part.shape} as {part.size} features"
            for part in task.observations.parts
        )
        return f"{parts}, with choices {task.actions.choices} and {task.actions.numbers} number(s)"

    if (ours := in_words(trained_on)) != (theirs := in_words(env)):
        raise ConfigError(f"{name} was trained on {ours}, but env has {theirs}.")


def only_picture(env: Task) -> Part | None:
    """The observation, if it is one picture with channels, apart from any mask."""
    part, *others = env.observations.without(env.observations.mask).parts or env.observations.parts
    return None if others or part.image is None or len(part.shape) < 3 else part


def is_game_screen(env: Task) -> bool:
    """Most of its cells are nearly always 0, and statistics would blow up the rest."""
    part = only_picture(env)
    return part is not None and part.bounded and part.scale == 1


def largest_divisor(number: int, limit: int) -> int:
    limit = limit if limit > 0 and number % limit == 0 else min(limit, 2**20)  # stay quick
    return next(size for size in range(max(1, min(limit, number)), 0, -1) if number % size == 0)


def envs_each(asked: int | None, usual: int, unit: int, why: str) -> int:
    """The environments in each of `unit` equal shares."""
    envs = math.ceil((asked or usual) / unit)
    if asked not in (None, envs * unit):
        raise ConfigError(
            f"num_envs={asked} must be a multiple of {unit}: {why}. num_envs={envs * unit} would "
            "work."
        )
    return envs


def minibatch_count(asked: int | None, usual: int, count: int, things: str) -> int:
    minibatches = largest_divisor(count, asked or usual)
    if asked not in (None, minibatches):
        raise ConfigError(
            f"minibatches={asked} must divide the {count} {things} on one device in a generation. "
            f"minibatches={minibatches} would work."
        )
    return minibatches


def generation_count(total_steps: int, steps_each: int) -> np.int32:
    generations = max(1, total_steps // steps_each)
    if generations > (most := np.iinfo(np.int32).max):
        raise ConfigError(
            f"total_steps={total_steps} is more generations than can be counted. "
            f"At most {most * steps_each} would work."
        )
    return np.int32(generations)


def weights_of(network: Network, features: int, outputs: int) -> int:
    """About how many a network has."""
    first, last = network.widths[0], network.widths[-1]
    hidden = sum(a * b for a, b in itertools.pairwise((first, *network.widths)))
    hidden *= 8 if network.torso == "lime" else 1
    return features * first + hidden + 8 * last * last * bool(network.memory) + last * outputs


def check_memory(needs: dict[str, float], memory: float) -> None:
    """Refuse settings whose bytes, by name, add up to more than a device has."""
    if sum(needs.values()) > memory:
        name = max(needs, key=needs.__getitem__)
        remedy = "Smaller networks" if name in ("actor", "critic") else "A smaller size"
        raise ConfigError(
            f"{name} needs about {needs[name] / 2**30:,.1f} GiB on each device, which has "
            f"{memory / 2**30:,.1f} for everything. {remedy} would work."
        )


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
