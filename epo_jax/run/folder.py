"""A run's folder: its config, its metrics and its checkpoints."""

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from epo_jax.run import checkpoints, tables
from epo_jax.run.checkpoints import Arrays
from epo_jax.run.stored_config import differences, read_json
from epo_jax.settings import ConfigError

FORMAT = 1
CONFIG, METRICS, CHECKPOINTS = "config.json", "metrics.csv", "checkpoints"

_LENGTHS = ("config.total_steps", "config.generations")
_LIBRARIES = ("epo-jax", "jax", "jaxlib", "flax", "optax", "gymnax", "orbax-checkpoint", "numpy")


def read_record(folder: Path) -> dict[str, Any]:
    """A run's `config.json`."""
    record = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if "epo_jax_format" not in record:
        seeds = " For one seed, add seed-N to the path." if any(folder.glob("seed-*")) else ""
        raise ConfigError(f"{folder} holds no run: it has no {CONFIG} written by epo_jax.{seeds}")
    if record["epo_jax_format"] != FORMAT:
        raise ConfigError(
            f"{folder} is in format {record['epo_jax_format']}, and this epo_jax reads format "
            f"{FORMAT}. A newer epo_jax would work."
        )
    return record


class Folder:
    """The folder of one run, for the process that writes it. `identity` says which run."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self.path, self.identity = Path(path).expanduser().resolve(), identity
        self.saved = 0  # the generation of the newest good checkpoint

    def open(self, stack: contextlib.ExitStack) -> Arrays | None:
        """Hold the folder until `stack` closes, and return the checkpoint to go on from, if any."""
        self._check()  # before the lock, so that a refusal leaves no trace
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".epo_jax.lock", timeout=0)
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise ConfigError(
                    f"run_dir={self.path} is in use by another run. Another folder would work."
                ) from None
        self._check()
        self.saved, arrays = checkpoints.restore(self.path / CHECKPOINTS) or (0, None)
        return arrays

    def begin(self, devices: int, metrics: tables.Table | None) -> None:
        """Write the config, and wind the metrics back to those of the checkpoint."""
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        record = {
            "epo_jax_format": FORMAT,
            **self.identity,
            "devices": devices,
            "versions": versions,
        }
        with self._writing():
            self._replace(CONFIG, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
            self._replace(METRICS, tables.to_csv(metrics, header=True) if metrics else "")
            checkpoints.set_aside(self.path / CHECKPOINTS, after=self.saved)

    def write(self, metrics: tables.Table) -> None:
        with self._writing(), (self.path / METRICS).open("a", encoding="utf-8", newline="") as file:
            file.write(tables.to_csv(metrics, header=not file.tell()))

    def save(self, generation: int, arrays: Arrays) -> None:
        if generation > self.saved:
            with self._writing():
                checkpoints.save(self.path / CHECKPOINTS, generation, arrays)
            self.saved = generation

    def _check(self) -> None:
        taken = [name for name in (CONFIG, METRICS, CHECKPOINTS) if (self.path / name).exists()]
        if not taken:
            return
        try:
            stored = read_record(self.path)
        except ConfigError as error:
            raise ConfigError(f"{error} Its {taken[0]} is left as it is.") from None
        changes = [
            f"{name.removeprefix('config.')} is {json.dumps(old)} there, not {json.dumps(new)}"
            for name, old, new in differences({k: stored[k] for k in self.identity}, self.identity)
            if not (name in _LENGTHS and old and new and new > old)
        ]
        if changes:
            raise ConfigError(
                f"run_dir={self.path} holds another run: {'; '.join(changes)}. The stored values "
                "or a new folder would work."
            )

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".epo_jax.{name}"
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            kept = f" The checkpoint of generation {self.saved} is intact." if self.saved else ""
            raise OSError(
                f"Cannot write to {self.path}: {checkpoints.brief(error)}.{kept}"
            ) from error
