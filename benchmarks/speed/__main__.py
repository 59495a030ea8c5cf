"""Environment steps a second, learning included, on whatever devices JAX finds."""

import argparse
import json
import os
from pathlib import Path

import jax

from benchmarks.speed import report, workloads
from benchmarks.speed.sides import Side, compare

SECTIONS = ("peers", "sac", "options", "parts", "agents", "sweeps")


def ours(name: str, steps: float, **job) -> Side:
    config = workloads.CONFIGS[name]
    generations = steps / ((config.num_envs or 64) * config.rollout_length * job.get("seeds", 1))
    return Side("ours", {"name": name, **job}, max(round(generations), 2))


def peers(scale: float):
    threads = sorted({1, os.cpu_count()})
    for name in workloads.TORCH:
        torch = {
            f"torch, {n} threads": Side("torch_epo", {"name": name, "threads": n}, 1)
            for n in threads
        }
        yield (
            name,
            {"epo_jax": ours(name, scale * (2.5e5 if name == "narrow" else 3e4)), **torch},
            True,
        )
    for name, c in workloads.REJAX.items():
        side = ours(name, scale * (2e6 if c.env == "CartPole-v1" and c.num_envs > 4 else 5e5))
        rejax = Side("rejax_ppo", workloads.for_rejax(c), side.generations)
        yield name, {"epo_jax": side, "rejax": rejax}, True
    for name, c in workloads.STRATEGIES.items():
        job, generations = (
            {"env": c.env, "population": c.population, "sigma": c.sigma},
            round(30 * scale),
        )
        sides = {
            "epo_jax": Side("ours", {"name": name}, generations),
            "evosax": Side("evosax_es", job, generations),
            "estorch": Side("estorch_es", job, 1),
        }
        yield name, sides, False


def sac(scale: float):
    for name, config in workloads.SAC.items():
        side = ours(name, scale * 1e6 / config.actor.width)
        rejax = Side("rejax_sac", workloads.for_rejax_sac(config), side.generations)
        yield name, {"epo_jax": side, "rejax": rejax}, False


def agents(scale: float):
    for title, group in workloads.AGENT_GROUPS.items():
        yield title, {x: ours(x, scale * (2e3 if "SAC" in x else 2e4)) for x in group}, False


def options(scale: float):
    for name, (_, theirs) in workloads.OPTIONS.items():
        torch = Side("torch_epo", {"name": name, "threads": os.cpu_count()}, 1)
        yield (
            name,
            {"epo_jax": ours(name, scale * 5e4)} | ({} if theirs is None else {"torch": torch}),
            False,
        )


def parts(scale: float):
    for env, steps in (("Pendulum", 1e5), ("Breakout", 3e4)):
        yield (
            env,
            {name: ours(name, scale * steps) for name in workloads.PARTS if env in name},
            False,
        )


def sweeps(scale: float):
    for name, sweep in workloads.SWEEPS.items():
        steps = scale * (3e5 if name == "width" else 1e6)
        yield name, {f"{name} {n}": ours(f"{name} {n}", steps) for n in sweep}, False
    name, steps = "CartPole 128 × 128", scale * 1e6
    yield "seeds", {f"seeds {n}": ours(name, steps, seeds=n) for n in (1, 8)}, False
    if jax.default_backend() == "cpu":
        yield (
            "devices",
            {f"CPU devices {n}": ours(name, steps, cpu_devices=n) for n in (1, 2)},
            False,
        )
        jobs = {n: {"name": "ES on CartPole-v1", "cpu_devices": n} for n in (1, 2)}
        sides = {f"ES, CPU devices {n}": Side("ours", job, 30) for n, job in jobs.items()}
        yield "devices for ES", sides, False
    else:
        counts = [2**n for n in range(jax.device_count().bit_length())]
        yield "devices", {f"devices {n}": ours(name, steps, devices=n) for n in counts}, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--scale", type=float, help="multiplies each run's length: 1 on a CPU, else 20"
    )
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share an accelerator
    scale = arguments.scale or (1 if jax.default_backend() == "cpu" else 20)
    results = {"machine": report.machine()}

    arguments.out.mkdir(parents=True, exist_ok=True)
    for section in arguments.only:
        results[section] = {}
        for name, sides, detailed in globals()[section](scale):
            results[section][name] = compare(sides, arguments.repeats, detailed)
            print(
                name,
                {side: round(x["rate"]) for side, x in results[section][name].items()},
                flush=True,
            )
            (arguments.out / "speed.json").write_text(json.dumps(results, indent=1))
    text = f"Speeds are thousands of steps a second: median (range).\n\n{report.tables(results)}"
    (arguments.out / "speed.md").write_text(text, encoding="utf-8")
    print(text)
    if "peers" in results:
        report.chart(results, arguments.out / "speed.png")


if __name__ == "__main__":
    main()
