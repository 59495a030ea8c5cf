"""Starting the sides of a comparison, and timing them in turn."""

import json
import statistics
import subprocess
import sys
import time
import venv
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax

ROOT = Path(__file__).parents[2]
# The torch package and estorch come with the test extra, at the versions of the parity suite.
PEERS = {
    "rejax_ppo": ["rejax==0.1.3", "gymnax==0.0.9"],
    "evosax_es": ["evosax==0.3.2", "gymnax>=1.1,<2"],
}


class Side(NamedTuple):
    module: str
    job: dict[str, Any]
    generations: int


def python_for(module: str) -> str:
    """An interpreter that has the module's peer, and the same JAX as this one."""
    if module not in PEERS:
        return sys.executable
    home = ROOT / "benchmarks" / ".peers" / module
    python = str(home / "bin" / "python")
    wanted = {"gpu": "jax[cuda12]", "tpu": "jax[tpu]"}.get(jax.default_backend(), "jax")
    packages = [*PEERS[module], f"{wanted}=={version('jax')}"]
    marker = home / "installed.json"
    if not marker.exists() or json.loads(marker.read_text()) != packages:
        venv.create(home, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        marker.write_text(json.dumps(packages))
    return python


def compare(sides: dict[str, Side], repeats: int, detailed: bool = False) -> dict[str, Any]:
    """Start each side cold, then let them take turns, so that a slow spell hits them all."""
    workers, results = {}, {}

    def ask(name: str, request: Any) -> dict[str, Any]:
        print(request, file=workers[name].stdin, flush=True)
        if not (answer := workers[name].stdout.readline()):
            raise RuntimeError(f"{name} failed on {sides[name].job}.")
        return json.loads(answer)

    try:
        for name, side in sides.items():
            command = [python_for(side.module), "-m", "benchmarks.speed.worker", side.module]
            began = time.perf_counter()
            workers[name] = subprocess.Popen(
                [*command, json.dumps(side.job)],
                cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
            )  # fmt: skip
            first = ask(name, side.generations)["seconds"]
            results[name] = {"first_result": time.perf_counter() - began, "first_call": first}
        turns = [
            {name: ask(name, side.generations) for name, side in sides.items()}
            for _ in range(repeats)
        ]
        for name, result in results.items():
            runs = [turn[name] for turn in turns]
            result["rates"] = [run["steps"] / run["seconds"] for run in runs]
            result["rate"] = statistics.median(result["rates"])
            result["compile"] = result.pop("first_call") - statistics.median(
                run["seconds"] for run in runs
            )
            result["host_bytes"] = runs[-1]["host_bytes"]
        if detailed:
            results["epo_jax"] = ask("epo_jax", "details") | results["epo_jax"]
    finally:
        for worker in workers.values():
            worker.kill()
            worker.wait()
    return results
