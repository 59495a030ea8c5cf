"""The metrics of runs, wherever those are: in results, in vmapped results, or in folders."""

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from epo_jax.run.train import Result
from epo_jax.store.folder import METRICS
from epo_jax.store.sweep_folders import entry_and_task, labels_of
from epo_jax.store.tables import Table, columns, read_csv

ByTask = dict[str, list[Table]]
"""A table for each seed. The only task has the name ""."""
Groups = dict[str, ByTask]


def gather(runs: Any) -> Groups:
    """By label. Unless `runs` is a mapping, a folder's label is its path."""
    if isinstance(runs, Mapping):
        found = {str(label): _labelled(label, group) for label, group in runs.items()}
    else:
        listed = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
        found = {}
        for run in filter(_is_path, listed):
            for inner, tasks in _in_folder(run).items():
                parts = [str(run)] * (len(listed) > 1 or not inner) + [inner] * bool(inner)
                found["/".join(parts)] = tasks
        if results := [run for run in listed if not _is_path(run)]:
            found["result"] = _labelled("result", results)
    if not found:
        raise ValueError("There is no run.")
    return found


def _labelled(label: Any, group: Any) -> ByTask:
    if isinstance(group, Mapping):
        return {str(task): _one_task(label, runs) for task, runs in group.items()}
    if isinstance(group, Result):
        return {"": list(_members(group))}
    if _is_path(group):
        first, *others = (found := _in_folder(group)).values()
        if others:
            raise ValueError(
                f"{group} holds a sweep over {', '.join(found)}. Give it without a label, or "
                "give one of its folders."
            )
        return first
    if isinstance(group, numbers.Real) or getattr(group, "shape", None) == ():
        return {"": [{"score": np.array([group], float)}]}
    is_list = isinstance(group, Sequence) or np.ndim(group) == 1
    if not is_list or not len(group):
        raise ValueError(f"{label!r} must have results, folders or scores, but has {group!r}.")
    tasks: ByTask = {}
    for member in group if isinstance(group, Sequence) else np.asarray(group):
        for task, tables in _labelled(label, member).items():
            tasks.setdefault(task, []).extend(tables)
    return tasks


def _one_task(label: Any, runs: Any) -> list[Table]:
    first, *others = _labelled(label, runs).values()
    if others:
        raise ValueError(f"{label!r} has several tasks under the name of one.")
    return first


def _members(result: Result) -> Iterator[Table]:
    metrics = {name: np.asarray(rows) for name, rows in result.metrics.items()}
    for index in np.ndindex(metrics["steps"].shape[:-1]):
        yield columns({name: rows[index] for name, rows in metrics.items()})


def _in_folder(path: str | os.PathLike[str]) -> Groups:
    """By the folders between `path` and each run's own, apart from those of seeds and tasks."""
    folder, found = Path(path).expanduser(), Groups()
    for file in sorted(folder.glob(METRICS)) or sorted(folder.rglob(METRICS)):
        if not file.stat().st_size:
            continue
        label, task = entry_and_task(labels_of(folder, file.parent))
        found.setdefault(label, {}).setdefault(task, []).append(read_csv(file))
    if not found:
        raise ValueError(f"{folder} holds no metrics: it is not a run, or a folder of runs.")
    return found


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def measured(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps and values of the rows where a metric is new: not NaN, and not carried over."""
    new = np.isfinite(table[name])
    if name in ("episode_return", "episode_length") and "episodes" in table:
        new &= table["episodes"] != 0
    if "fault" in table:
        new &= np.cumsum(table["fault"]) == 0
    return table["steps"][new], table[name][new]
