"""Where a sweep keeps each run, and what those folders' names say when they are read back."""

import re
import urllib.parse
from pathlib import Path

Labels = tuple[str, ...]
"""What sets a sweep's run apart, besides its seed: ("learning_rate=0.001", "env=Pendulum-v1")."""

_TASK = "env="


def folder_of(root: Path, labels: Labels, seed: int) -> Path:
    return root.joinpath(*map(_escaped, labels), f"seed-{seed}")


def labels_of(root: Path, folder: Path) -> Labels:
    """The inverse of `folder_of`."""
    names = [x for x in folder.relative_to(root).parts if not re.fullmatch(r"seed-\d+", x)]
    return tuple(map(urllib.parse.unquote, names))


def entry_and_task(labels: Labels) -> tuple[str, str]:
    """The names that a comparison gives a run. Either may be empty.

    >>> entry_and_task(("gamma=0.9", "env=Pendulum-v1", "epochs=2"))
    ('gamma=0.9, epochs=2', 'Pendulum-v1')
    """
    task = next((x.removeprefix(_TASK) for x in labels if x.startswith(_TASK)), "")
    return ", ".join(x for x in labels if not x.startswith(_TASK)), task


def _escaped(label: str) -> str:
    """With %XX for what would name another folder, a seed's, or none on some system."""
    unsafe = r'[/\\:*?"<>|%\0]|^\.|^s(?=eed-\d+$)'
    return re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", label)
