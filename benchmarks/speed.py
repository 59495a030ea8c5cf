"""Environment steps a second, learning included, beside the torch package on the same work."""

import argparse
import dataclasses
import statistics
import time

import jax

import epo_jax
from benchmarks import torch_peer

NETWORK = epo_jax.Network(torso="lime", width=64, depth=2)
NARROW = epo_jax.Config(
    env="Acrobot-v1",
    num_genes=16,
    gene_size=32,
    num_envs=128,
    rollout_length=128,
    epochs=2,
    minibatches=8,
    actor=NETWORK,
    critic=NETWORK,
    value_bins=250,
    normalize_observations=False,  # as in the torch package
)


def timed_run(config: epo_jax.Config, generations: int) -> tuple[int, float]:
    """The steps and seconds of one call of `train`."""
    steps = generations * config.num_envs * config.rollout_length
    config = dataclasses.replace(config, total_steps=steps)
    began = time.perf_counter()
    jax.block_until_ready(epo_jax.train(config, jax.random.key(0), progress=False))
    return steps, time.perf_counter() - began


def summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(f"Compilation and a first generation: {timed_run(NARROW, 1)[1]:.1f} s")
    ours, theirs = [], {1: [], 2: []}
    for _ in range(repeats):  # the sides take turns, so that a slow spell hits both
        steps, seconds = timed_run(NARROW, 20)
        ours.append(steps / seconds)
        for threads, rates in theirs.items():
            rates.append(torch_peer.steps_per_second(NARROW, threads, cycles=1))
    best = max(theirs.values(), key=statistics.median)
    print(f"epo_jax: {summary(ours)}\ntorch:   {summary(best)}")
    print(f"ratio:   {statistics.median(ours) / statistics.median(best):.1f}")


if __name__ == "__main__":
    main()
