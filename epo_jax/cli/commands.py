"""The `epo-jax` command."""

import dataclasses
import difflib
import functools
import inspect
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import tyro
from tyro.conf import Positional

import epo_jax
from epo_jax.cli import flags
from epo_jax.cli.configs import Algorithm, config_of
from epo_jax.envs import imported
from epo_jax.envs.config import adapter
from epo_jax.envs.imported import Library
from epo_jax.presets import Recipe
from epo_jax.run import sweeps
from epo_jax.run.interrupts import leave_now
from epo_jax.run.train import Request
from epo_jax.settings import ConfigError, suggest
from epo_jax.store.folder import CONFIG

Flags: Any = flags.flags_class()


def train(
    settings: Annotated[Flags, tyro.conf.arg(name="")],
    env: Positional[str | None] = None,
    seed: int = 0,
    seeds: int | None = None,
    sweep: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    together: bool | None = None,
    run_dir: Path | None = None,
    init: Path | None = None,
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
        sweep: NAME=A,B,... trains with each value. Given several times, with each combination.
        together: Whether seeds and floats share one vmap. The default is so on an accelerator.
        init: A run's folder, or a saved policy, to start from.
        run_dir: Where to save, and what to resume. The default is a new folder in runs.
        config: A JSON, YAML or TOML file of settings, or a run's config.json.
        algorithm: The default is the config file's, "es" with --variant, and else "epo".
        recipe: The preset's recipe, for "epo".
        track: Where else to send the metrics.
        checkpoint_seconds: The time between checkpoints.
    """
    if seeds is not None and seeds < 1:
        raise ConfigError(f"--seeds {seeds} must be at least 1.")
    given = flags.given(settings)
    configs = {
        labels: config_of(env, config, algorithm, recipe, [given, swept])
        for labels, swept in sweeps.combinations(flags.swept(sweep))
    }
    start = _start(init, env) if init else None
    name = "".join(c if c.isalnum() else "-" for c in next(iter(configs.values())).env)
    root = run_dir or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    members = sweeps.members_of(configs, range(seed, seed + (seeds or 1))) if seeds or sweep else []
    request = Request(None, start, checkpoint_seconds, track)
    try:
        if members:
            results = sweeps.train_all(members, request, root, together, progress=True)
        else:
            options = request._asdict()
            results = [epo_jax.train(configs[()], jax.random.key(seed), run_dir=root, **options)]
    except KeyboardInterrupt:
        print(f"epo-jax: interrupted. --run-dir {root} resumes the run.", file=sys.stderr)
        raise
    runs = [(x.folder(root), x.config) for x in members] or [(root, configs[()])]
    for (folder, chosen), result in zip(runs, results, strict=True):
        _report_run(folder, chosen, result)
    if diverged := sum(result.metrics["fault"].any() for result in results):
        sys.exit(f"epo-jax: {diverged} of {len(results)} runs diverged.")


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
        run_dir: A run's folder, a folder of runs, or a saved policy.
        episodes: How many to play.
        seed: The random seed of the episodes.
        gene: The gene to play. The default is the master, or else the fittest.
        best: Play the best policy, not the last.
        max_episode_steps: Where an episode is cut short. The default follows the time limit.
        env: An id, in place of the run's own.
    """
    below = [] if (run_dir / CONFIG).exists() else sorted(run_dir.rglob("seed-*"))
    for folder in below or [run_dir]:
        policy, key = _policy(folder, best, env), jax.random.key(seed)
        _report(folder, epo_jax.evaluate(policy, key, episodes, gene, max_episode_steps))


def compare(
    runs: Positional[list[Path]],
    metric: str | None = None,
    json: bool = False,
    out: Path | None = None,
    seed: int = 0,
) -> None:
    """Print interquartile means with intervals, and the chance that one entry beats another.

    Args:
        runs: Folders of seeds, or a sweep's folder.
        metric: What to score. The default is eval_return if all have it, or episode_return.
        json: Print JSON, and no table.
        out: A figure to write as well.
        seed: The random seed of the bootstrap.
    """
    found = epo_jax.compare(runs, jax.random.key(seed), metric)
    if out:
        found.figure().savefig(out)
    print(found.to_json() if json else found)


def plot(
    runs: Positional[list[Path]],
    out: Path | None = None,
    metrics: list[str] | None = None,
    labels: list[str] | None = None,
    smooth: float = 0.0,
) -> None:
    """Draw learning curves.

    Args:
        runs: Runs, folders of seeds, or a sweep's folder.
        out: The picture to write. The default is plot.png in the first folder.
        metrics: The panels. The default is the usual ones, and the genes'.
        labels: A name for each curve.
        smooth: The share of a run that a moving average spans.
    """
    if not runs:
        raise ConfigError("plot needs a run's folder.")
    out = out or runs[0] / "plot.png"
    epo_jax.plot(runs, out, metrics=metrics, labels=labels, smooth=smooth)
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
    out = out or _beside(run_dir, "policy.gif")
    epo_jax.render(_policy(run_dir, best, env), jax.random.key(seed), out, gene, frames)
    print(out)


def export(
    run_dir: Positional[Path],
    out: Path | None = None,
    gene: int | None = None,
    best: bool = False,
    env: str | None = None,
) -> None:
    """Write the policy as ONNX, or as a file that needs only JAX to run.

    Args:
        run_dir: A run's folder.
        out: The file to write, perhaps a .onnx. The default is policy.jaxexport in the folder.
        gene: The gene to keep. The default is the master, or else the fittest.
        best: Keep the best policy, not the last.
        env: An id, in place of the run's own.
    """
    epo_jax.export(
        _policy(run_dir, best, env), out := out or _beside(run_dir, "policy.jaxexport"), gene
    )
    print(out)


def save(
    run_dir: Positional[Path], out: Path | None = None, best: bool = False, env: str | None = None
) -> None:
    """Write the policy alone, for load_policy and --init.

    Args:
        run_dir: A run's folder.
        out: The file to write. The default is policy.npz in the folder.
        best: Keep the best policy, not the last.
        env: An id, in place of the run's own.
    """
    epo_jax.save(_policy(run_dir, best, env), out := out or run_dir / "policy.npz")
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
    commands: Any = {
        f.__name__: f for f in (train, evaluate, compare, plot, render, export, save, envs)
    }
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


def _start(init: Path, env: str | None) -> epo_jax.Policy:
    """A folder's own class is imported only where the command line names it."""
    return _policy(init, False, env if imported.is_module_id(env) and init.is_dir() else None)


def _policy(run_dir: Path, best: bool, env: str | None) -> epo_jax.Policy:
    if run_dir.is_file():
        return epo_jax.load_policy(run_dir, env)
    result = epo_jax.load(run_dir, env)
    return result.best_policy if best else result.policy


def _report_run(folder: Any, config: Any, result: epo_jax.Result) -> None:
    if result.metrics["fault"].any():
        print(f"{folder}: diverged")
    elif config.learns_encoder_alone:
        print(f"{folder}: an encoder")
    else:
        cap = getattr(config, "max_episode_steps", None)
        _report(folder, epo_jax.evaluate(result.policy, jax.random.key(0), max_episode_steps=cap))


def _beside(source: Path, name: str) -> Path:
    return source.with_suffix(Path(name).suffix) if source.is_file() else source / name


def _report(folder: Path, returns: Any) -> None:
    returns = jax.device_get(returns)
    summary = f"{returns.mean():.5g} ± {returns.std():.3g}"
    print(f"{folder}: greedy return {summary} over {len(returns)} episodes")
