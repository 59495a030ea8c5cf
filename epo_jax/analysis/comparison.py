"""`compare`: is one kind of run better than another?"""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from epo_jax.analysis.intervals import (
    Estimate,
    bootstrap,
    chance_of_improvement,
    interquartile_mean,
)
from epo_jax.analysis.runs import Groups, gather, measured
from epo_jax.ops.randomness import checked_key
from epo_jax.settings import suggest
from epo_jax.store.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Entry(NamedTuple):
    iqm: Estimate
    scores: dict[str, list[float]]  # by task, in the metric's units. The only task is ""
    diverged: int  # runs that a NaN stopped, which count with their scores until then


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table."""

    metric: str
    entries: dict[str, Entry]
    chances: dict[tuple[str, str], Estimate]  # that a run of the first beats one of the second

    def __repr__(self) -> str:
        rows = [["", "runs", f"{self.metric}: interquartile mean [95% interval]"]]
        for label, entry in self.entries.items():
            note = f", {entry.diverged} diverged" if entry.diverged else ""
            runs = sum(map(len, entry.scores.values()))
            rows.append([label, f"{runs}{note}", _in_words(entry.iqm, ".4g")])
        chances = [["", "", "chance that the first is better"]]
        for pair in itertools.combinations(self.entries, 2):
            chances.append([*pair, _in_words(self.chances[pair], ".2f")])
        return "\n\n".join(_aligned(table) for table in (rows, chances) if len(table) > 1)

    def to_json(self) -> str:
        """What is NaN is null."""

        def known(number: float) -> float | None:
            return number if math.isfinite(number) else None

        def estimate(found: Estimate) -> dict[str, float | None]:
            return {name: known(x) for name, x in found._asdict().items()}

        entries = {
            label: x._asdict() | {"iqm": estimate(x.iqm)} for label, x in self.entries.items()
        }
        chances = [{"of": a, "over": b, **estimate(x)} for (a, b), x in self.chances.items()]
        content = {"metric": self.metric, "entries": entries, "chances": chances}
        return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)

    def figure(self) -> "Figure":
        """Each entry's interquartile mean and interval, and its chance of beating the first."""
        from matplotlib.figure import Figure  # here, since it is slow to import

        first, *others = self.entries
        panels = {f"{self.metric}, interquartile mean": {x: e.iqm for x, e in self.entries.items()}}
        if others:
            panels[f"chance of beating {first}"] = {x: self.chances[x, first] for x in others}
        figure = Figure(figsize=(8, 1.2 + 0.4 * len(self.entries)), layout="constrained")
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, estimates) in zip(grid, panels.items(), strict=True):
            for label, (value, low, high) in estimates.items():
                row = list(self.entries).index(label)
                axes.plot([low, high], [row, row], color=f"C{row}", lw=9, solid_capstyle="butt")
                axes.plot(value, row, "k|", markersize=13)
            axes.set_xlabel(title, parse_math=False)
            axes.grid(axis="x", alpha=0.2)
        grid[0].set_yticks(range(len(self.entries)), list(self.entries), parse_math=False)
        grid[0].set_ylim(len(self.entries) - 0.4, -0.6)
        for axes in grid[1:]:
            axes.set_xlim(-0.03, 1.03)
            axes.axvline(0.5, color="gray", linestyle=":")
        return figure


def compare(
    runs: Any,
    key: Array,
    metric: str | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> Comparison:
    """Interquartile means with bootstrap intervals, and the chance that one entry beats another.

    `runs` maps each name to results, vmapped results, folders or plain scores, or to a mapping of
    those by task. A sweep's folder names its entries itself. A run's score is its mean `metric`
    over its last tenth: by default `eval_return` if all have that, and else `episode_return`.
    Several tasks' scores are scaled from 0 to 1 over `ranges`, by default their lowest and highest.

    >>> compare({"a": [1, 2, 3, 4], "b": [3, 4, 5, 6]}, jax.random.key(0)).chances["b", "a"].value
    0.875
    """
    groups = gather(runs)
    metric = metric or usual_return(groups)
    tasks = sorted(next(iter(groups.values())))
    for label, by_task in groups.items():
        if sorted(by_task) != tasks:
            raise ValueError(f"{label!r} has the tasks {sorted(by_task)}, but others have {tasks}.")
    raw = {
        label: {task: [_score(label, x, metric) for x in by_task[task]] for task in tasks}
        for label, by_task in groups.items()
    }
    for task in tasks:  # a run that diverged before it had a score counts as the worst
        worst = min((s for x in raw.values() for s in x[task] if not math.isnan(s)), default=None)
        if worst is None:
            raise ValueError(f"Every run diverged before it had an {metric}.")
        for x in raw.values():
            x[task] = [worst if math.isnan(s) else s for s in x[task]]
    scaled = {label: [np.array(x[task]) for task in tasks] for label, x in raw.items()}
    if len(tasks) > 1 or ranges:
        for index, task in enumerate(tasks):
            low, high = _range(task, [x[task] for x in raw.values()], ranges)
            for scores in scaled.values():
                scores[index] = (scores[index] - low) / (high - low or 1)
        metric = f"normalised {metric}"

    rng = np.random.default_rng(np.asarray(jax.random.key_data(checked_key(key))))
    entries, chances = {}, {}
    for label, by_task in groups.items():
        iqm = Estimate(*map(float, bootstrap(interquartile_mean, [scaled[label]], rng)))
        faults = [np.any(x.get("fault", 0)) for tables in by_task.values() for x in tables]
        entries[label] = Entry(iqm, raw[label], int(sum(faults)))
    for a, b in itertools.combinations(groups, 2):
        value, low, high = map(float, bootstrap(chance_of_improvement, [scaled[a], scaled[b]], rng))
        chances[a, b] = Estimate(value, low, high)
        chances[b, a] = Estimate(1 - value, 1 - high, 1 - low)
    return Comparison(metric, entries, chances)


def usual_return(groups: Groups) -> str:
    tables = [table for by_task in groups.values() for x in by_task.values() for table in x]
    known = (x for x in ("score", "eval_return") if all(x in table for table in tables))
    return next(known, "episode_return")


def _score(label: str, table: Table, metric: str) -> float:
    if "score" in table:
        if not np.isfinite(table["score"][0]):
            raise ValueError(f"{label!r} has the score {table['score'][0]}, which has no rank.")
        return float(table["score"][0])
    if metric not in table:
        raise ValueError(f"{label!r} has no metric {metric!r}. {suggest(metric, table)}")
    steps, values = measured(table, metric)
    if len(values):
        return float(values[steps >= 0.9 * steps[-1]].mean())
    if not np.any(table["fault"]):
        raise ValueError(f"A run of {label!r} has no {metric} yet. A longer one would.")
    return math.nan


def _range(task: str, scores: list[list[float]], ranges: Any) -> tuple[float, float]:
    if ranges is None:
        return min(map(min, scores)), max(map(max, scores))
    if task not in ranges or not ranges[task][0] < ranges[task][1]:
        raise ValueError(f"ranges must have a rising pair for the task {task!r}, such as (0, 500).")
    return ranges[task]


def _in_words(found: Estimate, form: str) -> str:
    interval = "" if math.isnan(found.low) else f" [{found.low:{form}}, {found.high:{form}}]"
    return f"{found.value:{form}}{interval}"


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
