"""The statistics of Agarwal et al. (arXiv 2108.13264). Scores are listed by task, [..., seeds]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Scores = list[np.ndarray]

RESAMPLES = 10_000
_AT_ONCE = 2**22  # redrawn scores


class Estimate(NamedTuple):
    """A value, and its 95% interval, which is NaN if a task has a single seed."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all tasks' runs.

    >>> float(interquartile_mean([np.array([0.0, 1.0]), np.array([3.0, 100.0])]))
    2.0
    """
    ordered = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def chance_of_improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """That a run of ours beats one of theirs on the same task. A tie counts half."""
    from scipy import stats  # here, since it is slow to import

    chances = []
    for x, y in zip(ours, theirs, strict=True):
        count = x.shape[-1]
        ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)[..., :count]
        wins = ranks.sum(axis=-1) - count * (count + 1) / 2  # Mann and Whitney's U
        chances.append(wins / (count * y.shape[-1]))
    return np.mean(chances, axis=0)


def widened_level(scores: Scores) -> float:
    """The level at which a percentile interval covers about 95% (Hesterberg, arXiv 1411.5279).

    A bootstrap takes the spread of n seeds for the true one, which is too narrow by √((n − 1) / n)
    and ignores that spread's own error.
    """
    from scipy import stats  # here, since it is slow to import

    runs = sum(x.shape[-1] for x in scores)
    freedom = runs - len(scores)
    return float(1 - 2 * stats.norm.sf(np.sqrt(runs / freedom) * stats.t.ppf(0.975, freedom)))


def bootstrap(
    statistic: Callable[..., np.ndarray],
    groups: list[Scores],
    rng: np.random.Generator,
    resamples: int = RESAMPLES,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`statistic(*groups)` and the ends of its interval. Seeds are redrawn within each task."""

    def redrawn(scores: Scores, count: int) -> Scores:
        return [x[..., rng.integers(x.shape[-1], size=(count, x.shape[-1]))] for x in scores]

    value, samples = statistic(*groups), [x for scores in groups for x in scores]
    if any(x.shape[-1] < 2 for x in samples):
        return value, value * np.nan, value * np.nan
    pieces = min(1 + resamples * sum(x.size for x in samples) // _AT_ONCE, resamples)
    counts = map(len, np.array_split(range(resamples), pieces))
    drawn = np.concatenate([statistic(*(redrawn(x, n) for x in groups)) for n in counts], axis=-1)
    tail = (1 - widened_level(samples)) / 2
    low, high = np.quantile(drawn, [tail, 1 - tail], axis=-1)
    return value, low, high
