"""The results as Markdown tables and a chart."""

import os
from pathlib import Path

import jax
from matplotlib.figure import Figure


def machine() -> str:
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return f"{devices}, {os.cpu_count()} cores, jax {jax.__version__}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def rate(side: dict) -> str:
    low, high = (extreme(side["rates"]) / 1000 for extreme in (min, max))
    digits = 0 if side["rate"] > 1e5 else 1
    return f"{side['rate'] / 1000:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def memory(side: dict) -> str:
    return f"{(side.get('device_bytes') or side['host_bytes']) / 2**20:,.0f}"


def peers_of(sides: dict) -> dict:
    """Each peer at whichever of its settings was the faster."""
    others = sorted(
        ((n, s) for n, s in sides.items() if n != "epo_jax"), key=lambda item: item[1]["rate"]
    )
    return {name.split(",")[0]: side for name, side in others}


def tables(results: dict) -> str:
    parts = []
    versus = [
        [
            name, peer, rate(sides["epo_jax"]), rate(side),
            f"{sides['epo_jax']['rate'] / side['rate']:.2f}",
            f"{sides['epo_jax']['first_result']:.1f} / {side['first_result']:.1f}",
        ]
        for name, sides in (results.get("peers", {}) | results.get("sac", {})).items()
        for peer, side in peers_of(sides).items()
    ]  # fmt: skip
    parts.append(
        table(["Workload", "Peer", "epo_jax", "Peer", "Ratio", "Cold run, s: ours / peer"], versus)
    )

    profile = [
        [
            name, f"{side['compile']:.1f}", memory(side),
            f"{side['rollout_seconds_a_step'] * side['rate']:.0%}",
            f"{side['flops_a_step'] * side['rate'] / side['machine_flops']:.0%}"
            f" of {side['machine_flops'] / 1e9:.0f}",
        ]
        for name, sides in results.get("peers", {}).items()
        if "flops_a_step" in (side := sides["epo_jax"])
    ]  # fmt: skip
    header = [
        "Workload",
        "Compilation, s",
        "Peak memory, MiB",
        "Time in rollouts",
        "Matrix rate, GFLOP/s",
    ]
    parts.append(table(header, profile))

    options = []
    for name, sides in results.get("options", {}).items():
        ours, theirs = sides["epo_jax"], sides.get("torch")
        beside = [rate(theirs), f"{ours['rate'] / theirs['rate']:.0f}"] if theirs else ["", ""]
        options.append([name, rate(ours), *beside])
    parts.append(table(["Option", "epo_jax", "torch", "Ratio"], options))

    for section in ("parts", "agents", "sweeps"):
        rows = []
        for sides in results.get(section, {}).values():
            first = next(iter(sides.values()))["rate"]
            rows += [
                [
                    name,
                    rate(side),
                    f"{side['rate'] / first:.2f}",
                    f"{side['compile']:.1f}",
                    memory(side),
                ]
                for name, side in sides.items()
            ]
        parts.append(
            table(
                ["Run", "Speed", "Against its first row", "Compilation, s", "Peak memory, MiB"],
                rows,
            )
        )
    return "\n\n".join(part for part in parts if part.count("\n") > 1) + "\n"


def on_device(results: dict) -> str:
    versus, alone = [], []
    for name, sides in results["peers"].items():
        ours = sides["epo_jax"]
        for peer, side in peers_of(sides).items():
            ratio = f"{ours['rate'] / side['rate']:.2f}"
            compiling = f"{ours['compile']:.0f} / {side['compile']:.0f}"
            versus.append([name, peer, rate(ours), rate(side), ratio, compiling])
        if len(sides) == 1:
            alone.append([name, rate(ours), f"{ours['compile']:.0f}", memory(ours)])
    header = ["Workload", "Peer", "epo_jax", "Peer", "Ratio", "Compilation, s: ours / peer"]
    parts = [
        f"{results['machine']}. Thousands of steps a second: median (range).",
        table(header, versus),
        table(["Run", "Speed", "Compilation, s", "Peak memory, MiB"], alone),
    ]
    return "\n\n".join(parts) + "\n"


def chart(results: dict, path: Path) -> None:
    bars = {
        f"{name}, against {peer}": sides["epo_jax"]["rate"] / side["rate"]
        for name, sides in results["peers"].items()
        for peer, side in peers_of(sides).items()
    }
    figure = Figure(figsize=(8, 0.3 * len(bars) + 1), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt=" %.1f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(0.5, 2 * max(bars.values())), xlabel="times the peer's steps a second"
    )
    axes.set_title(results["machine"], fontsize=9)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)
