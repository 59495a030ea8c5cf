"""Metrics as a table: a row for each generation, and a column for each number."""

import csv
from pathlib import Path

import numpy as np

Table = dict[str, np.ndarray]


def columns(metrics: Table) -> Table:
    """With `steps` first, and a metric of each gene spread over columns such as `fitness_0`."""
    table = {}
    for name in sorted(metrics, key=lambda name: (name != "steps", name)):
        rows = metrics[name].astype(int) if metrics[name].dtype == bool else metrics[name]
        if rows.ndim == 1:
            table[name] = rows
        else:
            table |= {f"{name}_{index}": column for index, column in enumerate(rows.T)}
    return table


def to_csv(metrics: Table, header: bool) -> str:
    """Every number in the fewest digits that read back exactly."""
    table = columns(metrics)
    rows = zip(*(column.astype(str) for column in table.values()), strict=True)
    return "".join(",".join(row) + "\n" for row in [*[table] * header, *rows])


def read_csv(path: Path) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = [row for row in csv.reader(file) if row] or [[]]
    if rows and (len(rows[-1]) < len(header) or not rows[-1][-1]):
        rows.pop()  # a run is writing it
    try:
        table = dict(zip(header, np.array(rows, float).T, strict=True))
    except ValueError as error:
        raise ValueError(f"{path} is not a table of metrics with at least one row.") from error
    if not {"steps", "episode_return"} <= table.keys():
        raise ValueError(f"{path} lacks the column steps or episode_return.")
    return table
