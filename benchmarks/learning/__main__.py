"""Greedy returns over 128 episodes, on seeds that no tuning has used.

Finished runs are kept, so the same command resumes, and several may share the work.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import time
from pathlib import Path

import filelock
import jax
import numpy as np

import epo_jax
from benchmarks.learning import report
from benchmarks.learning.suites import SUITES, WITH_RANDOM
from benchmarks.rescaled import Rescaled
from epo_jax.analysis.runs import measured
from epo_jax.store.stored_config import to_json


def run(config, seed: int, tested_on, encoder) -> dict:
    began = time.perf_counter()
    init = encoder and epo_jax.train(encoder, jax.random.key(seed), progress=False).policy
    result = epo_jax.train(config, jax.random.key(seed), progress=False, init=init)
    seconds, policy = time.perf_counter() - began, result.policy
    if isinstance(config.env, Rescaled):  # a glitch would be most of a mean return
        tested_on = {"env_params": {"glitch_rate": 0.0}}
    returns = epo_jax.evaluate(policy, jax.random.key(1000 + seed), **tested_on or {})
    scale = (config.env_params or {}).get("reward_scale", 1)
    pieces = min(len(result.metrics["steps"]), 50)
    steps, curve = (
        np.array_split(result.metrics[name], pieces) for name in ("steps", "episode_return")
    )
    return {
        "return": float(returns.mean()) / scale,
        "seconds": seconds,
        "steps": [int(piece[-1]) for piece in steps],
        "curve": [float(piece.mean()) / scale for piece in curve],
        "evaluations": [x.tolist() for x in measured(result.metrics, "eval_return")]
        if "eval_return" in result.metrics
        else None,
        "info": {
            name: [float(np.nanmean(rows[-len(rows) // 10 :])), float(np.nanmax(rows))]
            for name, rows in result.metrics.items()
            if name.startswith("info/")
        },
    }


def work(folder: Path, row, column: str, wait: bool) -> list[dict]:
    """All seeds of one config. One process takes them all, so that it compiles once."""
    config, encoder = row.configs[column], (row.encoders or {}).get(column)
    name = json.dumps([to_json(config.resolved()), to_json(row.tested_on), row.first_seed])
    name += json.dumps(to_json(encoder)) if encoder else ""
    name += getattr(config.env, "name", "")  # JSON has only an instance's class
    file = folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
    with filelock.FileLock(file.with_suffix(".lock"), timeout=-1 if wait else 0):
        runs = json.loads(file.read_text()) if file.exists() else []
        for seed in range(len(runs), row.seeds):
            runs.append(run(config, row.first_seed + seed, row.tested_on, encoder))
            file.with_suffix(".part").write_text(json.dumps(runs))
            file.with_suffix(".part").replace(file)
    scored = ({"return": x["info"][row.metric][0]} if row.metric else {} for x in runs)
    return [x | score for x, score in zip(runs, scored, strict=True)][: row.seeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    folder = arguments.out / "learning"
    folder.mkdir(parents=True, exist_ok=True)
    suites = {name: SUITES[name]() for name in arguments.only}
    for row in itertools.chain.from_iterable(rows.values() for rows in suites.values()):
        for column in row.configs:
            with contextlib.suppress(filelock.Timeout):
                work(folder, row, column, wait=False)
        jax.clear_caches()  # hundreds of programs would fill the memory

    print("Interquartile mean [95% interval], seeds that solve it, median seconds a run.\n")
    scored_rows, scored_runs = {}, {}
    for suite, rows in suites.items():
        runs = {
            name: {column: work(folder, row, column, wait=True) for column in row.configs}
            for name, row in rows.items()
        }
        (arguments.out / f"{suite}.md").write_text(
            text := report.table(rows, runs), encoding="utf-8"
        )
        report.curves(runs, arguments.out / f"{suite}.png")
        print(f"{suite}\n\n{text}", flush=True)
        if suite in WITH_RANDOM:
            print(report.beside_random(rows, runs), flush=True)
        if suite == "sac":
            print(report.to_targets(rows, runs), flush=True)
        if suite.endswith("_tasks"):
            scored_rows, scored_runs = scored_rows | rows, scored_runs | runs
    if scored_rows:
        print(f"scores\n\n{report.score_table(scored_rows, scored_runs)}")


if __name__ == "__main__":
    main()
