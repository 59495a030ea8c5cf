"""What a user waits for besides learning: starting, acting, evaluating, logging and saving."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
import psutil

import epo_jax
from benchmarks.kills import wait_until
from epo_jax.run import loop, resuming
from epo_jax.store import folder

KEY = jax.random.key(0)
COMMAND = [sys.executable, "-m", "epo_jax"]

OURS = """
import sys, jax, epo_jax
key, generations = jax.random.key(int(sys.argv[1])), 0
init, step = epo_jax.build(epo_jax.preset("CartPole-v1"))
state = init(key)
while generations % 4 or epo_jax.evaluate(state.policy, jax.random.key(1000)).mean() < 475:
    state, generations = step(state)[0], generations + 1
"""
# Its best gene, which a selection moves to the end, is tested after each cycle, off the clock.
THEIRS = """
import sys, time, torch, epo_jax
from benchmarks.speed.torch_epo import VectorEnv, make_trainer
from benchmarks.speed.workloads import NARROW, change
from benchmarks.waiting import greedy_return
torch.manual_seed(int(sys.argv[1]))
config = change(NARROW, env="CartPole-v1", num_envs=32, rollout_length=500, minibatches=64)
env, testing = VectorEnv(config.env, config.num_envs), 0.0
trainer = make_trainer(config, env, value_range=(0.0, 500.0))
for cycle in range(200):
    evolved, fitness = trainer.agent.learn_from(trainer.gather_experience_from(env))
    began = time.perf_counter()
    solved = greedy_return(trainer.agent, 15 if evolved else int(fitness.argmax())) >= 475
    testing += time.perf_counter() - began
    if solved:
        break
print(testing)
"""


def greedy_return(agent, gene: int) -> float:
    """The mean over 128 episodes of one of the torch package's genes."""
    import gymnasium
    import torch

    envs = gymnasium.make_vec("CartPole-v1", 128)
    (observations, _), playing, total = envs.reset(seed=1000), np.ones(128, bool), 0.0
    while playing.any():
        with torch.no_grad():
            actions = agent.get_actor_actions(torch.tensor(observations), gene)
        observations, rewards, terminated, truncated, _ = envs.step(actions.numpy())
        total, playing = total + rewards[playing].sum(), playing & ~terminated & ~truncated
    return total / 128


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f}–{max(seconds):.1f})"


def seconds_of(action, number: int = 1) -> float:
    """The median, after a call that compiles."""
    times = timeit.repeat(lambda: jax.block_until_ready(action()), number=number, repeat=6)
    return statistics.median(times[1:]) / number


def until_learning(root: Path, cache: Path) -> float:
    run_dir, began = Path(tempfile.mkdtemp(dir=root)), time.perf_counter()
    command = [*COMMAND, "train", "CartPole-v1", f"--run-dir={run_dir}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, **quiet) as run:
        metrics = run_dir / "metrics.csv"
        wait_until(run, lambda: metrics.exists() and metrics.stat().st_size)
        return time.perf_counter() - began


def starting(root: Path):
    helping = seconds_of(lambda: subprocess.check_output([*COMMAND, "train", "--help"]))
    yield "`epo-jax train --help`", f"{helping:.1f} s"
    for state in ("cold", "warm"):
        seconds = [until_learning(root, root / f"cache-{n}") for n in range(3)]
        yield (
            f"`epo-jax train CartPole-v1` to its first row of metrics, {state} cache",
            spread(seconds),
        )

    times = {OURS: [], THEIRS: []}
    for seed in range(3):
        for script, seconds in times.items():
            began = time.perf_counter()
            testing = subprocess.check_output(
                [sys.executable, "-c", script, str(seed)], stderr=subprocess.DEVNULL
            )
            seconds.append(time.perf_counter() - began - float(testing or 0))
    yield "A new process to a greedy 475 on CartPole", spread(times[OURS])
    yield "The same for the torch package", spread(times[THEIRS])


def playing():
    policy = epo_jax.train(epo_jax.preset("CartPole-v1"), KEY, progress=False).policy
    for count in (1, 10_000):
        observations = np.zeros((count, 4), np.float32).squeeze()
        seconds = seconds_of(lambda x=observations: policy.act(x), 100)
        yield f"`policy.act` on {count:,} observation(s)", f"{seconds * 1e6:,.0f} µs"
    for count in (128, 12_800):
        seconds = seconds_of(lambda n=count: epo_jax.evaluate(policy, KEY, n))
        yield f"`evaluate` on {count:,} episodes of 500 steps", f"{seconds * 1e3:,.0f} ms"


def recording(root: Path, seconds: float):
    """Timed from inside, since two runs differ by more than the cost that is sought."""
    spent, resident = [], []

    def timed(function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - began)
            resident.append(psutil.Process().memory_info().rss / 2**20)
            return result

        return call

    for name in ("open", "begin", "write"):
        setattr(folder.Folder, name, timed(getattr(folder.Folder, name)))
    resuming.save, loop._joined = timed(resuming.save), timed(loop._joined)
    probe = epo_jax.Config(env="CartPole-v1")
    steps = (
        probe.total_steps * seconds / seconds_of(lambda: epo_jax.train(probe, KEY, progress=False))
    )
    spent.clear(), resident.clear()
    began = time.perf_counter()
    epo_jax.train(
        epo_jax.Config(env="CartPole-v1", total_steps=int(steps)),
        KEY,
        run_dir=root / "long",
        progress=False,
    )
    total = time.perf_counter() - began
    yield f"Logging and checkpoints in a run of {total:.0f} s", f"{sum(spent) / total:.1%}"
    yield (
        "Its memory after a tenth, and at the end",
        f"{resident[len(resident) // 10]:.0f}, {resident[-1]:.0f} MiB",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="the length of the recorded run")
    parser.add_argument("--only", nargs="+", default=["starting", "playing", "recording"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        parts = {
            "starting": starting(root),
            "playing": playing(),
            "recording": recording(root, arguments.seconds),
        }
        for part in arguments.only:
            for row in parts[part]:
                print("| {} | {} |".format(*row), flush=True)
