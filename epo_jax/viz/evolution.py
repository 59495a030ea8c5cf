"""Panels of one run's genes: their fitness, their descent and their traits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from epo_jax.store.tables import Table

Panel = Callable[[Any], None]


def panels(table: Table) -> dict[str, Panel]:
    """By title. A run without a pool has none."""
    if "fitness_1" not in table:
        return {}
    found: dict[str, Panel] = {
        "fitness by gene, with selections": functools.partial(_draw_fitness, table)
    }
    if "parent_0" in table:
        found["descent, from parent to child"] = functools.partial(_draw_descent, table)
    for name in table:
        if name.startswith("trait_") and name.endswith("_0"):
            metric = name.removesuffix("_0")
            title = f"{metric.removeprefix('trait_')} by gene"
            found[title] = functools.partial(_draw_by_gene, table, metric)
    return found


def births(table: Table) -> np.ndarray:
    """[births, 2, 2]: lines from the parent's (steps, slot) to the child's, a generation later."""
    parents, steps = _by_gene(table, "parent"), table["steps"]
    rows, children = np.nonzero(np.isfinite(parents) & (parents != np.arange(parents.shape[1])))
    before = np.insert(steps, 0, 0)[rows]
    return np.array([[before, parents[rows, children]], [steps[rows], children]]).transpose(2, 0, 1)


def _by_gene(table: Table, metric: str) -> np.ndarray:
    genes = sum(name.startswith("fitness_") and name[8:].isdigit() for name in table)
    return np.stack([table[f"{metric}_{gene}"] for gene in range(genes)], axis=1)


def _draw_by_gene(table: Table, metric: str, axes: Any) -> None:
    axes.plot(table["steps"], _by_gene(table, metric), linewidth=0.8)


def _draw_fitness(table: Table, axes: Any) -> None:
    fitness = _by_gene(table, "fitness")
    # It is carried over until a round closes, or an episode ends.
    new = np.ones(len(fitness), bool)
    new[1:-1] = np.any(fitness[1:-1] != fitness[:-2], axis=1)
    axes.plot(table["steps"][new], fitness[new], linewidth=0.8)
    selections = table["steps"][table["evolved"] > 0]
    axes.vlines(selections, 0, 0.06, transform=axes.get_xaxis_transform(), color="black", lw=0.8)


def _draw_descent(table: Table, axes: Any) -> None:
    """A line for each slot, in the colour that it has in the other panels. Births have a dot."""
    from matplotlib.collections import LineCollection
    from matplotlib.ticker import MaxNLocator

    slots, lines = np.arange(_by_gene(table, "parent").shape[1]), births(table)
    colors = np.array([f"C{slot}" for slot in slots])
    of_parents = colors[lines[:, 0, 1].astype(int)].tolist()
    axes.hlines(slots, 0, table["steps"][-1], colors=colors.tolist(), linewidth=0.8)
    axes.add_collection(LineCollection(list(lines), colors=of_parents, linewidth=0.6))
    axes.scatter(*lines[:, 1].T, color=of_parents, s=6, zorder=3)
    axes.set_ylabel("gene")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
