"""How well the default config learns: as it is, at other reward scales, and off centre."""

import argparse
import time

import jax

import epo_jax
from benchmarks.rescaled import Rescaled

TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200}
CHANGES = {
    "rewards × 1000": {"reward_scale": 1e3},
    "rewards × 0.001": {"reward_scale": 1e-3},
    "observations + 1000": {"observation_shift": 1e3},
}


def report(name: str, change: str, config: epo_jax.Config, seeds: int) -> None:
    scale = (config.env_params or {}).get("reward_scale", 1.0)
    returns, seconds = [], []
    for seed in range(seeds):
        began = time.perf_counter()
        result = epo_jax.train(config, jax.random.key(seed), progress=False)
        played = epo_jax.evaluate(result.policy, jax.random.key(1000 + seed))
        returns.append(float(played.mean()) / scale)
        seconds.append(time.perf_counter() - began)
    reached = sum(value >= TARGETS[name] for value in returns)
    listed = ", ".join(f"{value:.0f}" for value in returns)
    print(
        f"| {name} | {change} | {listed} | {reached} of {seeds} | {max(seconds):.0f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    print("| Environment | Change | Greedy return by seed | At target | Slowest run, s |")
    print("|---|---|---|---|---|")
    for name in TARGETS:
        report(name, "none", epo_jax.Config(env=name), seeds)
        env = Rescaled(name)
        for change, params in CHANGES.items():
            report(name, change, epo_jax.Config(env=env, env_params=params), seeds)


if __name__ == "__main__":
    main()
