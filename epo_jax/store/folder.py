"""A run's folder: its config, its metrics and its checkpoints."""

import contextlib
import importlib.metadata
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from epo_jax.settings import ConfigError
from epo_jax.store import checkpoints, files, identity, metrics_log, tables
from epo_jax.store.arrays import Arrays
from epo_jax.store.checkpoints import Checkpoint
from epo_jax.store.identity import Identity
from epo_jax.store.stored_config import read_json

FORMAT = 2
CONFIG, METRICS, CHECKPOINTS = "config.json", tables.NAME, "checkpoints"

_LIBRARIES = ("epo-jax", "jax", "jaxlib", "flax", "optax", "gymnax", "numpy")


def local_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path. `pathlib` would take a URL for a folder whose name ends in a colon."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ConfigError(
            f"{os.fspath(path)!r} is a URL. A folder on this machine would work, such as one "
            "where the bucket is mounted."
        )
    return Path(path).expanduser().resolve()


def read_identity(folder: Path) -> Identity:
    """A run's `config.json`."""
    stored = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if "epo_jax_format" not in stored:
        seeds = " For one seed, add seed-N to the path." if any(folder.glob("seed-*")) else ""
        raise ConfigError(f"{folder} holds no run: it has no {CONFIG} written by epo_jax.{seeds}")
    if stored["epo_jax_format"] not in range(1, FORMAT + 1):
        raise ConfigError(
            f"{folder} is in format {stored['epo_jax_format']}, and this epo_jax reads up to "
            f"format {FORMAT}. A newer epo_jax would work."
        )
    return stored


def refusal(folder: Path, conflicts: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"run_dir={folder} holds another run: {'; '.join(conflicts)}. The stored values or a new "
        "folder would work. To start that from this run's weights, use --init, or init= in Python."
    )


class Folder:
    """The folder of one run, as the first process writes it. Others only keep their parts there."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.logged = metrics_log.Extent()  # up to the newest good checkpoint
        self.identity: Identity = {}

    def stored(self) -> Identity | None:
        """The identity of the run that is here, if there is one."""
        taken = [name for name in (CONFIG, METRICS, CHECKPOINTS) if (self.path / name).exists()]
        try:
            return read_identity(self.path) if taken else None
        except ConfigError as error:
            raise ConfigError(f"{error} Its {taken[0]} is left as it is.") from None

    def check(self, asked: Identity) -> Identity | None:
        """The same, after refusing a run that is not the one `asked` for."""
        stored = self.stored()
        if stored and (conflicts := list(identity.conflicts(stored, asked))):
            raise refusal(self.path, conflicts)
        return stored

    def open(self, asked: Identity, stack: contextlib.ExitStack) -> Checkpoint | None:
        """Hold the folder until `stack` closes, and return the checkpoint to go on from, if any."""
        self.check(asked)  # before the lock, so that a refusal leaves no trace
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".epo_jax.lock", timeout=0)
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise ConfigError(
                    f"run_dir={self.path} is in use by another run. Another folder would work."
                ) from None
        stored = self.check(asked)
        self.identity = asked | {"id": stored.get("id") if stored else uuid.uuid4().hex}
        checkpoint = checkpoints.restore(self.path / CHECKPOINTS)
        self.logged = metrics_log.Extent(checkpoint.generation if checkpoint else 0)
        return checkpoint

    def begin(self, devices: int, metrics: tables.Table | None) -> None:
        """Write the config, and wind the metrics back to those of the checkpoint."""
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        content = {"epo_jax_format": FORMAT, **self.identity}
        content |= {"devices": devices, "versions": versions}
        with self._writing():
            with files.replacing(self.path / CONFIG) as file:
                file.write(json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n")
            with files.replacing(self.path / METRICS) as file:
                file.writelines(tables.to_csv(metrics or {}, header=True))
            checkpoints.set_aside(self.path / CHECKPOINTS, after=self.logged.rows)
            if metrics:
                self.logged = metrics_log.rewrite(self.path / CHECKPOINTS, metrics)

    def write(self, metrics: tables.Table) -> None:
        with self._writing(), (self.path / METRICS).open("ab") as file:
            file.writelines(tables.to_csv(metrics, header=not file.tell()))

    def save(self, checkpoint: Checkpoint) -> int:
        """Its `metrics` are those since the last save. Returns the oldest generation still kept."""
        with self._writing():
            self.logged = checkpoints.save(self.path / CHECKPOINTS, checkpoint, self.logged)
        return checkpoints.generations(self.path / CHECKPOINTS)[0]

    def save_part(self, generation: int, host: int, stamp: str, state: Arrays) -> None:
        with self._writing():
            checkpoints.save_part(self.path / CHECKPOINTS, generation, host, stamp, state)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            saved = self.logged.rows
            kept = f" The checkpoint of generation {saved} is intact." if saved else ""
            raise OSError(f"Cannot write to {self.path}: {error}.{kept}") from error
