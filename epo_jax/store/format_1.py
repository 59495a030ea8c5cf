"""Reading the checkpoints of format 1, which are folders, as today's."""

import warnings
from pathlib import Path

import numpy as np
import zstandard

Arrays = dict[str, np.ndarray]


def sealed_bytes(checkpoint: Path) -> bytes:
    """Orbax kept them as one compressed chunk. Its other files, some hidden, say nothing more."""
    with zstandard.open(checkpoint / "run" / "0") as file:
        return file.read()


def migrate(arrays: Arrays) -> Arrays:
    """Add the state and the metrics that format 1 lacks."""
    rows, is_es = len(arrays["metrics/steps"]), "state/archive" in arrays
    added = _for_es(arrays) if is_es else _for_epo(arrays)
    for name in ("lost_episodes", "capped_episodes") if is_es else ("lost_episodes",):
        added[f"metrics/{name}"] = np.zeros(rows, np.int32)
    for name in () if is_es else ("value_low", "value_high"):
        added[f"metrics/{name}"] = np.full(rows, np.nan, np.float32)
    return arrays | added


def _for_es(arrays: Arrays) -> Arrays:
    added = _copied(arrays, "state/policy/", "state/record_policy/")
    if "state/moments/mean" in arrays:
        added["state/reach"] = np.full_like(arrays["state/moments/mean"], -1)
    return added | {"state/lower_bound": arrays["state/best_return"]}


def _for_epo(arrays: Arrays) -> Arrays:
    # The best return was partly luck. Its neighbours' median is what the run had really reached.
    returns = arrays["metrics/episode_return"]
    best = np.argmax(np.nan_to_num(returns, nan=-np.inf))
    with warnings.catch_warnings(action="ignore"):  # returns are NaN until an episode ends
        bound = np.nan_to_num(np.nanmedian(returns[max(best - 4, 0) : best + 5]), nan=-np.inf)
    added = {
        "state/record/episode_return": arrays["state/best_return"],
        "state/record/lower_bound": np.array(bound, np.float32),
        "state/record/stands": np.array(returns[-1] < bound),
        "state/scores/episode_length": np.array(np.nan, np.float32),
        "state/scores/recent": np.tile(arrays["state/scores/fitness"], (3, 1)),
        "state/slots/carried/round_reward": np.zeros_like(arrays["state/slots/episode_return"]),
    }
    zeros = ["loss_streak"]
    zeros += [f"record/block/{name}" for name in ("mean", "variance", "count")]
    evidence = "sightings", "trial_steps", "failed_trials", "idle_steps"
    zeros += [f"learner/range_evidence/{name}" for name in evidence]
    added |= {f"state/{name}": np.zeros((), np.float32) for name in zeros}
    added |= _copied(arrays, "state/best_policy/", "state/record/policy/")
    for source in ("policy/params/", "policy/value_range/", "learner/average_critic/"):
        added |= _copied(arrays, f"state/{source}", f"state/learner/trial/{source.split('/')[1]}/")
    return added


def _copied(arrays: Arrays, source: str, target: str) -> Arrays:
    return {
        target + name.removeprefix(source): array
        for name, array in arrays.items()
        if name.startswith(source)
    }
