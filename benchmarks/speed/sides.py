"""Starting the sides of a comparison, and timing them in turn."""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock

ROOT = Path(__file__).parents[2]
# The other peers come with the test extra, as does all else that these two need.
PEERS = {
    "rejax_ppo": ["rejax==0.1.3", "gymnax==0.0.9"],
    "rejax_sac": ["rejax==0.1.3", "gymnax==0.0.9"],
    "evosax_es": ["evosax==0.3.2", "dotmap==1.3.30"],
}


class Side(NamedTuple):
    module: str
    job: dict[str, Any]
    generations: int
    flags: str = ""  # for XLA


class Worker:
    """A side in a process of its own."""

    def __init__(self, side: Side) -> None:
        command = [sys.executable, "-m", "benchmarks.speed.worker", side.module]
        environment = environment_for(side)
        self.side, self.began = side, time.perf_counter()
        self.process = subprocess.Popen(
            [*command, json.dumps(side.job)],
            cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip

    def ask(self, request: Any) -> dict[str, Any]:
        print(request, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(f"{self.side.module} failed on {self.side.job}.")
        return json.loads(answer)

    def run(self) -> dict[str, Any]:
        return self.ask(self.side.generations)


def environment_for(side: Side) -> dict[str, str]:
    """A peer's own packages go before ours, so that both sides have the very same JAX."""
    paths = [peer_folder(side.module)] if side.module in PEERS else []
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([*paths, os.environ.get("PYTHONPATH", ".")]),
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {side.flags}".strip(),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the sides share an accelerator
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }


def peer_folder(module: str) -> str:
    folder = ROOT / "benchmarks" / ".peers" / "-".join(PEERS[module])
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*install, "--target", folder, *PEERS[module]], check=True)
    return str(folder)


def compare(
    sides: dict[Any, Side], repeats: int, detailed: bool = False, at_once: int = 1
) -> dict[Any, Any]:
    """Start each side cold, then let them take turns, so that a slow spell hits them all."""
    workers = {}

    def start(name: Any) -> dict[str, float]:
        worker = workers[name] = Worker(sides[name])
        first = worker.run()["seconds"]
        return {"first_result": time.perf_counter() - worker.began, "first_call": first}

    try:
        with ThreadPoolExecutor(at_once) as threads:
            results = dict(zip(sides, threads.map(start, sides), strict=True))
        turns = [{name: workers[name].run() for name in sides} for _ in range(repeats)]
        for name, result in results.items():
            runs = [turn[name] for turn in turns]
            result["rates"] = [run["steps"] / run["seconds"] for run in runs]
            result["rate"] = statistics.median(result["rates"])
            result["compile"] = result.pop("first_call") - statistics.median(
                run["seconds"] for run in runs
            )
            result["host_bytes"] = runs[-1]["host_bytes"]
            result["device_bytes"] = runs[-1]["device_bytes"]
        if detailed:
            results["epo_jax"] = workers["epo_jax"].ask("details") | results["epo_jax"]
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.wait()
    return results
