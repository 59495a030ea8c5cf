"""Learning curves from run folders."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from epo_jax.store.folder import METRICS
from epo_jax.store.tables import Table, read_csv
from epo_jax.viz import evolution

_PANELS = (
    "episode_return",
    "population_return",
    "novelty",
    "reward_weight",
    "gene_spread",
    "entropy",
)


def plot(runs: Sequence[str | os.PathLike[str]], path: str | os.PathLike[str]) -> None:
    """Overlay runs in one picture. A folder of `seed-N` runs is drawn as their median and range.

    plot(["runs/epo", "runs/ppo"], "curves.png")
    """
    from matplotlib.figure import Figure  # here, since it is slow to import

    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    groups = {str(run): _seeds(Path(run).expanduser()) for run in runs}
    if not groups:
        raise ValueError("There is no run to plot.")
    known = dict.fromkeys(name for seeds in groups.values() for name in seeds[0])
    names = [name for name in _PANELS if name in known] + [n for n in known if n.endswith("_loss")]
    pools = {
        f"{title}\n{label}": draw
        for label, seeds in groups.items()
        for title, draw in evolution.panels(seeds[0]).items()
    }

    rows = -(-(len(names) + len(pools)) // 3)
    figure = Figure(figsize=(12, 3 * rows), layout="constrained")
    first, *others = (figure.add_subplot(rows, 3, 1 + i) for i in range(len(names) + len(pools)))
    for axes, (title, draw) in zip(others, pools.items(), strict=False):
        draw(axes)
        axes.set_title(title, fontsize=10, parse_math=False)
    for axes, name in zip([first, *others[len(pools) :]], names, strict=True):
        for index, seeds in enumerate(groups.values()):
            if name in seeds[0]:
                _draw_spread(axes, seeds, name, f"C{index}")
        axes.set_title(name.replace("_", " "), fontsize=10)
    labels = [f"{k} ({len(seeds)} seeds)" if len(seeds) > 1 else k for k, seeds in groups.items()]
    for text in first.legend(first.lines, labels, fontsize=8).get_texts():
        text.set_parse_math(False)
    for axes in figure.axes:
        axes.set_xlabel("environment steps")
        axes.ticklabel_format(axis="x", scilimits=(0, 3))
        axes.grid(alpha=0.2)
    figure.savefig(path, dpi=100)


def _seeds(folder: Path) -> list[Table]:
    files = sorted(folder.glob(METRICS)) or sorted(folder.glob(f"seed-*/{METRICS}"))
    files = [file for file in files if file.stat().st_size]
    if not files:
        raise ValueError(f"{folder} holds no metrics: it is not a run, or a folder of seeds.")
    return list(map(read_csv, files))


def _draw_spread(axes: Any, seeds: list[Table], name: str, color: str) -> None:
    steps = max((table["steps"] for table in seeds), key=lambda steps: steps[-1])
    values = [np.interp(steps, table["steps"], table[name], np.nan, np.nan) for table in seeds]
    with warnings.catch_warnings(action="ignore"):  # returns are NaN until an episode ends
        low, median, high = np.nanpercentile(values, [0, 50, 100], axis=0)
    axes.plot(steps, median, color=color, linewidth=1.2, marker="." if len(steps) < 3 else None)
    axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
