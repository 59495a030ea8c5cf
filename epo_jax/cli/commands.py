"""The `epo-jax` command."""

import dataclasses
import difflib
import functools
import inspect
import os
import sys
import time
import typing
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import tyro
from tyro.conf import Positional

import epo_jax
from epo_jax.algorithms import config_class
from epo_jax.cli import flags
from epo_jax.envs import imported
from epo_jax.envs.config import adapter
from epo_jax.envs.imported import Library
from epo_jax.presets import Recipe
from epo_jax.run.interrupts import leave_now
from epo_jax.settings import ConfigError, suggest
from epo_jax.store import identity
from epo_jax.store.stored_config import from_json, read_json

Algorithm = Literal["epo", "es", "sac", "pretrain"]
Flags: Any = flags.flags_class()


def train(
    settings: Annotated[Flags, tyro.conf.arg(name="")],
    env: Positional[str | None] = None,
    seed: int = 0,
    seeds: int | None = None,
    run_dir: Path | None = None,
    config: Path | None = None,
    algorithm: Algorithm | None = None,
    recipe: Recipe = "default",
    track: tuple[Literal["tensorboard", "wandb"], ...] = (),
    checkpoint_seconds: float = 60.0,
) -> None:
    """Train, or resume. Flags override the config file, which overrides the environment's preset.

    Args:
        env: An id that `epo-jax envs` lists, or my_module:MyClass.
        seed: The random seed, or the first of several.
        seeds: Train this many seeds, each in a folder seed-N inside the run's.
        run_dir: Where to save, and what to resume. The default is a new folder in runs.
        config: A JSON file of settings, or a run's config.json.
        algorithm: The default is the config file's, "es" with --variant, and else "epo".
        recipe: The preset's recipe, for "epo".
        track: Where else to send the metrics.
        checkpoint_seconds: The time between checkpoints.
    """
    chosen = _config(env, config, algorithm, recipe, flags.given(settings))
    if seeds is not None and seeds < 1:
        raise ConfigError(f"--seeds {seeds} must be at least 1.")
    name = "".join(c if c.isalnum() else "-" for c in chosen.env)
    root = run_dir or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    for number in range(seed, seed + (seeds or 1)):
        folder = root if seeds is None else root / f"seed-{number}"
        options: Any = {"run_dir": folder, "track": track, "checkpoint_seconds": checkpoint_seconds}
        try:
            result = epo_jax.train(chosen, jax.random.key(number), **options)
        except KeyboardInterrupt:
            print(f"epo-jax: interrupted. --run-dir {root} resumes the run.", file=sys.stderr)
            raise
        if chosen.learns_encoder_alone:
            print(f"{folder}: an encoder")
            continue
        cap = getattr(chosen, "max_episode_steps", None)
        _report(folder, epo_jax.evaluate(result.policy, jax.random.key(0), max_episode_steps=cap))


def evaluate(
    run_dir: Positional[Path],
    episodes: int = 128,
    seed: int = 0,
    gene: int | None = None,
    best: bool = False,
    max_episode_steps: int | None = None,
    env: str | None = None,
) -> None:
    """Print the mean return of greedy episodes.

    Args:
        run_dir: A run's folder, or a folder of seeds.
        episodes: How many to play.
        seed: The random seed of the episodes.
        gene: The gene to play. The default is the master, or else the fittest.
        best: Play the best policy, not the last.
        max_episode_steps: Where an episode is cut short. The default follows the time limit.
        env: An id, in place of the run's own.
    """
    for folder in sorted(run_dir.glob("seed-*")) or [run_dir]:
        policy, key = _policy(folder, best, env), jax.random.key(seed)
        _report(folder, epo_jax.evaluate(policy, key, episodes, gene, max_episode_steps))


def plot(runs: Positional[list[Path]], out: Path | None = None) -> None:
    """Draw learning curves.

    Args:
        runs: Runs, or folders of seeds, to overlay.
        out: The picture to write. The default is plot.png in the first folder.
    """
    if not runs:
        raise ConfigError("plot needs a run's folder.")
    epo_jax.plot(runs, out := out or runs[0] / "plot.png")
    print(out)


def render(
    run_dir: Positional[Path],
    out: Path | None = None,
    seed: int = 0,
    gene: int | None = None,
    best: bool = False,
    frames: int = 500,
    env: str | None = None,
) -> None:
    """Make a GIF of a greedy episode.

    Args:
        run_dir: A run's folder.
        out: The file to write. The default is policy.gif in the folder.
        seed: The random seed of the episode.
        gene: The gene to play. The default is the master, or else the fittest.
        best: Play the best policy, not the last.
        frames: The most steps to draw.
        env: An id, in place of the run's own.
    """
    out = out or run_dir / "policy.gif"
    epo_jax.render(_policy(run_dir, best, env), jax.random.key(seed), out, gene, frames)
    print(out)


def export(
    run_dir: Positional[Path],
    out: Path | None = None,
    gene: int | None = None,
    best: bool = False,
    env: str | None = None,
) -> None:
    """Write the policy as a file that needs only JAX to run.

    Args:
        run_dir: A run's folder.
        out: The file to write. The default is policy.jaxexport in the folder.
        gene: The gene to keep. The default is the master, or else the fittest.
        best: Keep the best policy, not the last.
        env: An id, in place of the run's own.
    """
    epo_jax.export(_policy(run_dir, best, env), out := out or run_dir / "policy.jaxexport", gene)
    print(out)


def envs(library: Positional[Library] = "gymnax") -> None:
    """List environment ids.

    Args:
        library: Whose to list.
    """
    for name in adapter(library).names():
        print(name if library == "gymnax" else f"{library}:{name}")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "epo-jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.formatwarning = lambda message, *_, **__: f"epo-jax: warning: {message}\n"
    try:
        _parse(arguments or ["--help"])()
    except BrokenPipeError:  # as after `| head`
        os._exit(0)
    except (ValueError, OSError, epo_jax.NonFiniteError) as error:
        sys.exit(f"epo-jax: {error}")
    except KeyboardInterrupt:
        leave_now(130)  # XLA may still be at work


def _parse(arguments: list[str]) -> Any:
    """The chosen command, ready to call."""
    commands: Any = {f.__name__: f for f in (train, evaluate, plot, render, export, envs)}
    name, *rest = arguments
    if name in ("-h", "--help"):
        lines = [f"  {key:10}{f.__doc__.split('.')[0]}" for key, f in commands.items()]
        return lambda: print("usage: epo-jax COMMAND [--help]\n", *lines, sep="\n")
    if name not in commands:
        raise ConfigError(f"{name!r} is not a command. {suggest(name, commands)}")

    @functools.wraps(commands[name])
    def bound(*arguments: Any, **options: Any) -> Any:
        return functools.partial(commands[name], *arguments, **options)

    call, unknown = tyro.cli(bound, args=rest, prog=f"epo-jax {name}", return_unknown_args=True)
    if unknown:
        known = [*inspect.signature(commands[name]).parameters]
        known += [field.name for field in dataclasses.fields(Flags)] if name == "train" else []
        known = [f"--{x.replace('__', '.').replace('_', '-')}" for x in known]
        word = unknown[0].partition("=")[0]
        hint = (
            suggest(word, known)
            if difflib.get_close_matches(word, known)
            else f"See epo-jax {name} --help."
        )
        raise ConfigError(f"{word!r} is not an option of {name}. {hint}")
    return call


def _config(
    env: str | None,
    file: Path | None,
    algorithm: str | None,
    recipe: Recipe,
    changes: dict[str, Any],
) -> Any:
    stored = read_json(file) if file else {}
    algorithm = algorithm or stored.get("algorithm")
    if "epo_jax_format" in stored:  # a run's; one in format 1 lacks the later settings
        stored = stored["config"] if "chosen" in stored else identity.settled(stored)
        if file and env is None:
            imported.check_stored(stored["env"], file.parent)
    env, stored = (
        env or stored.get("env"),
        {k: v for k, v in stored.items() if k not in ("env", "algorithm")},
    )
    if not isinstance(env, str):
        raise ConfigError("train needs an environment's id, as in: epo-jax train CartPole-v1")
    algorithm = algorithm or ("es" if "variant" in stored | changes else "epo")
    if algorithm not in (known := typing.get_args(Algorithm)):
        raise ConfigError(f"algorithm={algorithm!r} is unknown. {suggest(algorithm, known)}")
    if algorithm != "epo" and recipe != "default":
        raise ConfigError(f"--recipe {recipe} is for --algorithm epo, not {algorithm}.")
    config = epo_jax.preset(env, recipe) if algorithm == "epo" else config_class(algorithm)(env=env)
    for layer in (stored, changes):
        config = from_json(type(config), layer, config)
    return config


def _policy(run_dir: Path, best: bool, env: str | None) -> epo_jax.Policy:
    result = epo_jax.load(run_dir, env)
    return result.best_policy if best else result.policy


def _report(folder: Path, returns: Any) -> None:
    returns = jax.device_get(returns)
    summary = f"{returns.mean():.5g} ± {returns.std():.3g}"
    print(f"{folder}: greedy return {summary} over {len(returns)} episodes")
