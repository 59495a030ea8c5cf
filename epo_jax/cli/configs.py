"""A config from a preset, a file and flags, each over the one before."""

import tomllib
import typing
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML, YAMLError

from epo_jax.algorithms import config_class
from epo_jax.envs import imported
from epo_jax.presets import Recipe, preset
from epo_jax.settings import ConfigError, suggest
from epo_jax.store import identity
from epo_jax.store.stored_config import from_json, read_json

Algorithm = Literal["epo", "es", "sac", "pretrain"]


def config_of(
    env: str | None,
    file: Path | None,
    algorithm: str | None,
    recipe: Recipe,
    changes: list[dict[str, Any]],
) -> Any:
    stored = _read(file) if file else {}
    algorithm = algorithm or stored.get("algorithm")
    if "epo_jax_format" in stored:  # a run's; one in format 1 lacks the later settings
        stored = stored["config"] if "chosen" in stored else identity.settled(stored)
        if file and env is None:
            imported.check_stored(stored["env"], file.parent)
    layers = [stored, {} if env is None else {"env": env}, *changes]
    given = {name: value for layer in layers for name, value in layer.items()}
    if not isinstance(env := given.get("env"), str):
        raise ConfigError("train needs an environment's id, as in: epo-jax train CartPole-v1")
    algorithm = algorithm or ("es" if "variant" in given else "epo")
    if algorithm not in (known := typing.get_args(Algorithm)):
        raise ConfigError(f"algorithm={algorithm!r} is unknown. {suggest(algorithm, known)}")
    if algorithm != "epo" and recipe != "default":
        raise ConfigError(f"--recipe {recipe} is for --algorithm epo, not {algorithm}.")
    config = preset(env, recipe) if algorithm == "epo" else config_class(algorithm)(env=env)
    for layer in layers:
        settings = {name: x for name, x in layer.items() if name not in ("env", "algorithm")}
        config = from_json(type(config), settings, config)
    return config


def _read(file: Path) -> dict[str, Any]:
    suffix = file.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        return read_json(file)
    try:
        if suffix == ".toml":
            return tomllib.loads(file.read_text(encoding="utf-8-sig"))
        content = YAML(typ="safe").load(file.read_bytes())  # YAML 1.2, where 1e-3 is a number
    except (ValueError, YAMLError) as error:
        words = " ".join(str(error).split())
        raise ConfigError(f"{file} is not valid {suffix[1:].upper()}: {words}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} must hold settings by name, such as total_steps: 1e6.")
    return content
