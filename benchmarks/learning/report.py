"""Finished runs as tables and charts."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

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
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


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


def against_size(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="environments", ylabel="greedy return")
    for column in next(iter(runs.values())):
        middle, low, high = np.transpose(
            [interval([x["return"] for x in row[column]]) for row in runs.values()]
        )
        axes.plot(list(runs), middle, marker="o", label=column)
        axes.fill_between(list(runs), low, high, alpha=0.15)
    axes.legend()
    figure.savefig(path, dpi=90)
