"""Finished runs as tables and charts."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.learning import untuned
from benchmarks.learning.suites import Row

Runs = dict[str, dict[str, list[dict]]]  # by row, by column, by seed


def interval(values: list[float]) -> tuple[float, float, float]:
    """The interquartile mean, and its 95% bootstrap interval over seeds."""
    resampled = np.random.default_rng(0).choice(values, (10_000, len(values)))
    low, high = np.percentile(stats.trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return stats.trim_mean(values, 0.25), low, high


def table(rows: dict[str, Row], runs: Runs) -> str:
    def cell(seeds: list[dict], target: float | None) -> str:
        returns = [run["return"] for run in seeds]
        digits = 2 if max(map(abs, returns)) < 2 else 1
        middle, low, high = (f"{round(x, digits) + 0:.{digits}f}" for x in interval(returns))
        reached = "" if target is None else f", {sum(x >= target for x in returns)}/{len(returns)}"
        seconds = np.median([run["seconds"] for run in seeds])
        return f"{middle} [{low}, {high}]{reached}, {seconds:.0f} s"

    targeted = any(row.target is not None for row in rows.values())
    header = ["", *["Solved at"] * targeted, *next(iter(runs.values()))]
    lines = [header, ["---"] * len(header)]
    for name, row in rows.items():
        target = ["" if row.target is None else str(row.target)] * targeted
        lines.append([name, *target, *(cell(seeds, row.target) for seeds in runs[name].values())])
    return _markdown(lines)


def curves(runs: Runs, path: Path) -> None:
    """Training returns: the interquartile mean over seeds, and their range."""
    height = -(-len(runs) // 3)
    figure = Figure(figsize=(12, 2.8 * height), layout="constrained")
    for index, (name, columns) in enumerate(runs.items()):
        axes = figure.add_subplot(height, 3, index + 1, title=name, xlabel="environment steps")
        for column, seeds in columns.items():
            steps, returns = (
                np.array([run[key] for run in seeds], float) for key in ("steps", "curve")
            )
            axes.plot(steps.mean(axis=0), stats.trim_mean(returns, 0.25), label=column)
            axes.fill_between(steps.mean(axis=0), returns.min(0), returns.max(0), alpha=0.15)
        axes.ticklabel_format(axis="x", scilimits=(0, 3))
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def score_table(rows: dict[str, Row], runs: Runs) -> str:
    """Each column's score on each task, and its mean shortfall from 1 over the tasks."""
    rng, middles, resampled = np.random.default_rng(0), [], []
    for name, columns in runs.items():
        random = untuned.random_return(rows[name].configs["default"])
        returns = np.array([[run["return"] for run in seeds] for seeds in columns.values()])
        drawn = np.stack([rng.choice(x, (10_000, len(x))) for x in returns], axis=1)
        middles.append(untuned.scores(stats.trim_mean(returns, 0.25, axis=-1), random))
        resampled.append(untuned.scores(stats.trim_mean(drawn, 0.25, axis=-1), random))
    low, high = np.percentile(1 - np.mean(resampled, axis=0), [2.5, 97.5], axis=0)
    shortfalls = zip(1 - np.mean(middles, axis=0), low, high, strict=True)
    header = ["", *next(iter(runs.values()))]
    lines = [header, ["---"] * len(header)]
    lines += [[name, *(f"{x:.2f}" for x in row)] for name, row in zip(runs, middles, strict=True)]
    lines.append(["Mean shortfall", *("{:.3f} [{:.3f}, {:.3f}]".format(*x) for x in shortfalls)])
    return _markdown(lines)


def beside_random(rows: dict[str, Row], runs: Runs) -> str:
    """A random policy's return, and each `info` metric: late in training, and at its highest."""
    lines = [["", "Mean", "Highest"], ["---"] * 3]
    for name, row in rows.items():
        random, seeds = untuned.random_return(row.configs["default"]), runs[name]["default"]
        lines.append([f"{name}: a random policy", f"{random:.3g}", ""])
        for metric in seeds[0]["info"]:
            late, highest = np.array([run["info"][metric] for run in seeds]).T
            lines.append([metric, f"{late.mean():.3g}", f"{highest.max():.3g}"])
    return _markdown(lines)


def to_targets(rows: dict[str, Row], runs: Runs) -> str:
    """Until the first evaluation that meets the target: the median over seeds, and their range."""

    def cell(seeds: list[dict], target: float) -> str:
        steps = [
            next((s for s, x in zip(*run["evaluations"], strict=True) if x >= target), np.inf)
            for run in seeds
        ]
        pace = np.median([run["seconds"] / run["steps"][-1] for run in seeds])
        low, middle, high = np.percentile(steps, [0, 50, 100], method="nearest")
        return f"{middle / 1e3:.0f}k ({low / 1e3:.0f}–{high / 1e3:.0f}), {middle * pace:.1f} s"

    header = ["", *next(iter(runs.values()))]
    lines = [[name, *(cell(x, rows[name].target) for x in runs[name].values())] for name in rows]
    return _markdown([header, ["---"] * len(header), *lines])


def _markdown(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
