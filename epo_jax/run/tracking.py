"""Copies of the metrics for TensorBoard and for Weights & Biases."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from epo_jax.envs.config import import_extra
from epo_jax.settings import ConfigError, suggest
from epo_jax.store.tables import Table, columns

Log = Callable[[int, dict[str, float]], None]


@contextlib.contextmanager
def _tensorboard(library: Any, folder: Path, identity: dict[str, Any]) -> Iterator[Log]:
    def log(steps: int, row: dict[str, float]) -> None:
        for name, value in row.items():
            writer.add_scalar(name, value, steps)

    with contextlib.closing(library.Writer(str(folder / "tensorboard"))) as writer:
        yield log


@contextlib.contextmanager
def _wandb(library: Any, folder: Path, identity: dict[str, Any]) -> Iterator[Log]:
    # A copy of a folder is a run of its own. Folders from format 1 have no id.
    marks = [identity["id"]] if identity["id"] else [identity["key"], identity["config"]["env"]]
    run_id = hashlib.sha256(json.dumps([str(folder), *marks]).encode()).hexdigest()[:16]
    options = {"name": folder.name, "config": identity["config"], "resume": "allow"}
    options["reinit"] = "create_new"  # beside any run that the user has open
    with library.init(dir=folder, id=run_id, allow_val_change=True, **options) as run:
        yield lambda steps, row: run.log(row, step=steps)


_TRACKERS = {"tensorboard": ("tensorboard.summary", _tensorboard), "wandb": ("wandb", _wandb)}


def check(names: Sequence[str], run_dir: Any) -> None:
    if isinstance(names, str):
        raise ConfigError(f"track={names!r} must be a list, such as [{names!r}].")
    for name in names:
        if name not in _TRACKERS:
            raise ConfigError(f"track has the unknown name {name!r}. {suggest(name, _TRACKERS)}")
        if run_dir is None:
            raise ConfigError(f"track={name!r} writes into the run's folder. Give a run_dir.")
        import_extra(_TRACKERS[name][0], name)


def start(
    name: str, folder: Path, identity: dict[str, Any], stack: contextlib.ExitStack
) -> Callable[[Table], None]:
    """A function that sends rows of metrics to a tracker, until `stack` closes."""
    module, tracker = _TRACKERS[name]
    log = stack.enter_context(tracker(import_extra(module, name), folder, identity))

    before: list[float] = []  # the time and the steps at the last call. The first has compiled

    def write(metrics: Table) -> None:
        table = {name: column.tolist() for name, column in columns(metrics).items()}
        steps, now = table.pop("steps"), time.perf_counter()
        if before:
            table["steps_per_second"] = [(steps[-1] - before[1]) / (now - before[0])] * len(steps)
        before[:] = now, steps[-1]
        for index, step in enumerate(steps):
            row = {name: column[index] for name, column in table.items()}
            log(step, {name: x for name, x in row.items() if not math.isnan(x)})

    return write
