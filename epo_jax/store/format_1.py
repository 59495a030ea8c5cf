"""Reading the checkpoints of format 1, which are folders, as today's."""

import hashlib
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from flax import serialization

from epo_jax.store.arrays import Arrays, prefixed, under

# How names start, then and now. The first that matches holds.
_RENAMED = {
    r"best_policy/": "record/policy/",
    r"best_return": "record/episode_return",
    r"learner/addons/(\w+)/kept": r"shared/addons/\1/shared",
    r"learner/addons/": "shared/addons/",
    r"learner/average_critic/0/": "shared/learner/average_critic/params/",
    r"learner/average_critic/1/": "shared/learner/average_critic/value_range/",
    r"learner/pace": "shared/learner/learning_rate_scale",
    r"(learner|members)/optimizer_states": r"shared/\1/optimizer",
    r"(learner|members|scores|moments|archive|reward_weight|waited)": r"shared/\1",
    r"slots/carried/critic": "device/rollout/memory/critic",
    r"slots/carried/returns": "device/round/returns",
    r"slots/carried/": "device/addons/",
    r"slots/memory": "device/rollout/memory/actor",
    r"slots/": "device/rollout/",
}


def read(checkpoint: Path) -> tuple[Arrays, Arrays]:
    """The state and the metrics, with what format 1 lacks added."""
    # Orbax kept one compressed chunk: a SHA-256, then msgpack. Its other files say nothing more.
    with zstandard.open(checkpoint / "run" / "0") as file:
        sealed = memoryview(file.read())
    if hashlib.sha256(sealed[32:]).digest() != sealed[:32]:
        raise ValueError("its checksum does not match")
    unpacked: Any = serialization.msgpack_restore(sealed[32:])  # type: ignore[arg-type]
    arrays = {name: np.array(x) for name, x in unpacked.items()}
    state = {_renamed(name): x for name, x in under(arrays, "state/").items()}
    metrics = under(arrays, "metrics/")

    zeros = np.zeros(len(metrics["steps"]), np.int32)
    unknown = np.full(len(zeros), np.nan, np.float32)
    if "shared/archive" in state:
        return _for_es(state), metrics | {"lost_episodes": zeros, "capped_episodes": zeros}
    added: Arrays = {"lost_episodes": zeros, "value_low": unknown, "value_high": unknown}
    if metrics["fitness"].shape[1] > 1:
        added["parent"] = np.full(metrics["fitness"].shape, np.nan, np.float32)
    return _for_epo(state, metrics["episode_return"]), metrics | added


def _renamed(name: str) -> str:
    for old, new in _RENAMED.items():
        if re.match(old, name):
            return re.sub(old, new, name, count=1)
    return name


def _for_es(state: Arrays) -> Arrays:
    added = prefixed("record/policy/", under(state, "policy/"))
    added["record/lower_bound"] = state["record/episode_return"]
    added["record/stands"] = np.array(False)
    if "shared/moments/mean" in state:
        added["shared/reach"] = np.full_like(state["shared/moments/mean"], -1)
    return state | added


def _for_epo(state: Arrays, returns: np.ndarray) -> Arrays:
    # The best return was partly luck. Its neighbours' median is what the run had really reached.
    best = np.argmax(np.nan_to_num(returns, nan=-np.inf))
    with warnings.catch_warnings(action="ignore"):  # returns are NaN until an episode ends
        bound = np.nan_to_num(np.nanmedian(returns[max(best - 4, 0) : best + 5]), nan=-np.inf)
    added = {
        "record/lower_bound": np.array(bound, np.float32),
        "record/stands": np.array(True),  # until a block of returns says otherwise
        "shared/scores/episode_length": np.array(np.nan, np.float32),
        "shared/scores/recent": np.tile(state["shared/scores/fitness"], (3, 1)),
        "device/round/reward": np.zeros_like(state["device/rollout/episode_return"]),
    }
    zeros = ["loss_streak", "block/mean", "block/variance", "block/count"]
    evidence = "sightings", "trial_steps", "failed_trials", "idle_steps"
    zeros += [f"screen/evidence/{name}" for name in evidence]
    added |= {f"shared/{name}": np.zeros((), np.float32) for name in zeros}
    for source in ("policy/params/", "policy/value_range/", "shared/learner/average_critic/"):
        added |= prefixed(f"shared/screen/trial/{source.split('/')[-2]}/", under(state, source))
    if (previous := state.pop("device/rollout/previous", None)) is not None:
        added["device/rollout/memory/action"] = previous[..., :-1]
        added["device/rollout/memory/reward"] = previous[..., -1:]
    return state | added
