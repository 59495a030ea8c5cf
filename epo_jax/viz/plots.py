"""Learning curves."""

import functools
import numbers
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from epo_jax.analysis.intervals import bootstrap, interquartile_mean
from epo_jax.analysis.runs import Groups, gather, measured
from epo_jax.settings import suggest
from epo_jax.store.tables import Table
from epo_jax.viz import evolution

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = (
    "episode_return",
    "eval_return",
    "population_return",
    "novelty",
    "reward_weight",
    "gene_spread",
    "entropy",
    "alpha",
)
_POINTS, _RESAMPLES = 250, 1000  # of a curve, and of its band
_COLUMNS = 3


def plot(
    runs: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    metrics: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    smooth: float = 0.0,
) -> "Figure":
    """Overlay runs, given as for `compare`: over seeds, the interquartile mean and its interval.

    `metrics` are the panels, by default the usual ones and the genes'. `labels` rename the curves.
    `smooth` is the share of a run that a moving average spans. The figure is saved to any `path`.

        plot(["runs/epo", "runs/ppo"], "curves.pdf", metrics=["episode_return"], smooth=0.05)
    """
    from matplotlib.figure import Figure  # here, since it is slow to import

    if not isinstance(smooth, numbers.Real) or not 0 <= smooth <= 1:
        raise ValueError(f"smooth={smooth!r} must be a share of the run, such as 0.05.")
    groups = _relabelled(gather(runs), labels)
    names = _chosen(groups, [metrics] if isinstance(metrics, str) else metrics)
    tasks = dict.fromkeys(task for by_task in groups.values() for task in by_task)
    panels: list[tuple[str, evolution.Panel]] = [
        (_title(name, task), functools.partial(_draw_curves, groups, task, name, smooth))
        for name in names
        for task in tasks
    ]
    if metrics is None:
        panels[len(tasks) : len(tasks)] = [
            (f"{title}\n{label} {task}".strip(), draw)
            for label, by_task in groups.items()
            for task, seeds in by_task.items()
            for title, draw in evolution.panels(seeds[0]).items()
        ]

    rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for index, (title, draw) in enumerate(panels):
        draw(axes := figure.add_subplot(rows, columns, 1 + index, xlabel="environment steps"))
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.ticklabel_format(axis="x", scilimits=(0, 3))
        axes.grid(alpha=0.2)
    _add_legend(figure.axes[0], groups)
    if path is not None:
        figure.savefig(path, dpi=100)
    return figure


def curve(seeds: list[Table], name: str, smooth: float) -> tuple[np.ndarray, np.ndarray]:
    """Steps that all seeds have reached, and each seed's values there, [points, seeds]."""
    series = [_smoothed(*measured(table, name), smooth) for table in seeds if name in table]
    series = [(steps, values) for steps, values in series if len(steps)]
    if not series:
        return np.empty(0), np.empty((0, 1))
    # A seed that has diverged keeps its last value, so that it does not cut the others short.
    sound = [table["steps"][-1] for table in seeds if not np.any(table.get("fault", 0))]
    steps = np.unique(np.concatenate([steps for steps, _ in series]))
    steps = steps[(steps >= max(x[0] for x, _ in series)) & (steps <= min(sound, default=np.inf))]
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, min(len(steps), _POINTS)).astype(int))]
    return steps, np.stack([np.interp(steps, *one) for one in series], axis=-1)


def _smoothed(steps: np.ndarray, values: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Means over a centred window, which is at least as wide as the points of a curve are apart."""
    if len(steps) < 2:
        return steps, values
    reach = steps[-1] * max(share, 1 / _POINTS) / 2
    first, last = (
        np.searchsorted(steps, steps - reach),
        np.searchsorted(steps, steps + reach, "right"),
    )
    sums = np.cumulative_sum(values, dtype=float, include_initial=True)
    return steps, (sums[last] - sums[first]) / (last - first)


def _draw_curves(groups: Groups, task: str, name: str, smooth: float, axes: Any) -> None:
    for index, by_task in enumerate(groups.values()):
        steps, values = curve(by_task.get(task, []), name, smooth)
        rng = np.random.default_rng(0)
        middle, low, high = bootstrap(interquartile_mean, [[values]], rng, _RESAMPLES)
        marker = "." if len(steps) < 3 else None
        axes.plot(steps, middle, color=f"C{index}", linewidth=1.2, marker=marker)
        axes.fill_between(steps, low, high, color=f"C{index}", alpha=0.2, linewidth=0)


def _add_legend(axes: Any, groups: Groups) -> None:
    seeds = {label: len(next(iter(by_task.values()))) for label, by_task in groups.items()}
    labels = [f"{label} ({count} seeds)" if count > 1 else label for label, count in seeds.items()]
    for text in axes.legend(axes.lines, labels, fontsize=8).get_texts():
        text.set_parse_math(False)


def _relabelled(groups: Groups, labels: Sequence[str] | None) -> Groups:
    if labels is None:
        return groups
    if isinstance(labels, str) or not len(labels) == len(set(labels)) == len(groups):
        raise ValueError(f"labels={labels!r} must list a name of its own for each of {[*groups]}.")
    return dict(zip(labels, groups.values(), strict=True))


def _chosen(groups: Groups, asked: Sequence[str] | None) -> list[str]:
    firsts = [seeds[0] for by_task in groups.values() for seeds in by_task.values()]
    if any("steps" not in table for table in firsts):
        raise ValueError("Plain scores have no curve. compare(...).figure() would draw them.")
    known = dict.fromkeys(name for table in firsts for name in table)
    for name in asked or ():
        if name not in known:
            raise ValueError(f"No run has the metric {name!r}. {suggest(name, known)}")
    usual = [name for name in _PANELS if name in known] + [x for x in known if x.endswith("_loss")]
    return list(asked or usual)


def _title(name: str, task: str) -> str:
    words = name if name.startswith("info/") else name.replace("_", " ")
    return f"{words}\n{task}".strip()
