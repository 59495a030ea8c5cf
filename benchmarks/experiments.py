"""What it costs to go from runs to a table, a figure and a deployed policy."""

import argparse
import functools
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import epo_jax
from benchmarks.speed.workloads import CONFIGS, both
from benchmarks.waiting import COMMAND, KEY
from epo_jax.algorithms import EPO
from epo_jax.store import sweep_folders, tables

DIAGNOSTICS = "episodes", "episode_length", "explained_variance", "clip_fraction", "gradient_norm"


def timed(action) -> float:
    began = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - began


def command(*words) -> str:
    """Its time and peak memory in a new process, imports included."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen([*COMMAND, *map(str, words)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{words} failed.")
    return f"{time.perf_counter() - began:.1f} s, {peak / 2**20:,.0f} MiB"


def analysing(root: Path):
    """Folders are filled with the rows of one real run, drawn at random."""
    metrics = epo_jax.train(epo_jax.Config(env="CartPole-v1"), KEY, progress=False).metrics
    rng = np.random.default_rng(0)
    for entries, seeds, rows in ((2, 5, 250), (12, 20, 2500), (2, 256, 250)):
        folder = root / f"{entries}-{seeds}"
        for entry, seed in np.ndindex(entries, seeds):
            drawn = rng.integers(len(metrics["steps"]), size=rows)
            table = {name: x[drawn] for name, x in metrics.items()} | {"steps": np.arange(rows)}
            (run := sweep_folders.folder_of(folder, (f"entry={entry}",), seed)).mkdir(parents=True)
            (run / tables.NAME).write_bytes(b"".join(tables.to_csv(table, header=True)))
        size = f"{entries} entries × {seeds} seeds × {rows:,} generations"
        yield f"`epo-jax compare`, {size}", command("compare", folder)
        yield f"`epo-jax plot`, {size}", command("plot", folder, "--metrics", "episode_return")


def deploying(root: Path):
    for width in (64, 1024):
        config = epo_jax.Config(env="CartPole-v1", total_steps=1, epochs=1, **both(width=width))
        policy = epo_jax.train(config, KEY, progress=False).policy
        calls = {
            "`save`": functools.partial(epo_jax.save, policy, root / "policy.npz"),
            "`load_policy`": functools.partial(epo_jax.load_policy, root / "policy.npz"),
            "`export` to ONNX": functools.partial(epo_jax.export, policy, root / "policy.onnx"),
        }
        seconds = ", ".join(f"{timed(call):.2f}" for call in calls.values())
        yield f"{', '.join(calls)}, {width:,} wide", f"{seconds} s"


def sweeping(root: Path):
    config = epo_jax.Config(env="CartPole-v1", total_steps=2e5, num_genes=1)

    def plain():
        return [epo_jax.train(config, jax.random.key(n), progress=False) for n in range(16)]

    def swept(name: str, together: bool):
        return epo_jax.sweep(
            config, seeds=16, run_dir=root / name, together=together, progress=False
        )

    plain()
    yield (
        "16 seeds of 200k steps through `train`, compiled, with no folders",
        f"{timed(plain):.1f} s",
    )
    for name, together in (("in turn", False), ("together", True)):
        first, again = (timed(functools.partial(swept, name + x, together)) for x in "12")
        yield (
            f"`sweep` of those into folders, {name}: first, and again",
            f"{first:.1f}, {again:.1f} s",
        )


def diagnosing(root: Path):
    """XLA drops what only an unused metric needs, so the same generation runs with and without."""

    @jax.jit(static_argnums=(2, 3))
    def generations(trainer, state, count, dropped):
        def step(state, _):
            state, metrics = trainer.step(state)
            return state, {name: x for name, x in metrics.items() if not name.startswith(dropped)}

        return jax.lax.scan(step, state, length=count)

    for name, count in (("CartPole 4 × 128", 20), ("CartPole 128 × 128", 2), ("Pendulum", 3)):
        trainer = EPO.create(CONFIGS[name], 1, 2**34)
        state = jax.jit(EPO.init)(trainer, jax.random.key_data(KEY))
        whole, bare = (
            functools.partial(generations, trainer, state, count, x) for x in ((), DIAGNOSTICS)
        )
        costs = [(timed(whole) + timed(whole)) / (timed(bare) + timed(bare)) - 1 for _ in range(31)]
        low, middle, high = statistics.quantiles(costs[1:])
        yield (
            f"The learner's diagnostics on {name}",
            f"{middle:.1%} (quartiles {low:.1%}, {high:.1%})",
        )


PARTS = {part.__name__: part for part in (analysing, deploying, sweeping, diagnosing)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    with tempfile.TemporaryDirectory() as temporary:
        for part in parser.parse_args().only:
            for row in PARTS[part](Path(temporary)):
                print("| {} | {} |".format(*row), flush=True)
