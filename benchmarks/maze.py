"""The four evolution strategies in the example maze: where they end, and their best paths."""

import argparse
import dataclasses

import jax
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import epo_jax
from epo_jax.data.episodes import USUAL_CAP, recorder
from epo_jax.run.evaluate import play_greedily
from examples import maze


@jax.jit
def path_of(policy: epo_jax.Policy) -> jax.Array:
    watcher = recorder(maze.Params().max_steps_in_episode, lambda step: step.observation)
    return play_greedily(policy, jax.random.key(0), 1, None, USUAL_CAP, watcher)[1][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="docs/images/maze.png")
    picture = parser.parse_args().picture
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, variant in zip(figure.subplots(1, 4), ("es", "ns", "nsr", "nsra"), strict=True):
        config, distances = dataclasses.replace(maze.CONFIG, variant=variant), []
        for seed in range(5):
            result = epo_jax.train(config, jax.random.key(seed), progress=False)
            distances.append(f"{-result.metrics['best_return'][-1]:.2f}")
            axes.plot(*path_of(result.policy).T, linewidth=1.2)
        print(f"{variant}: ends {', '.join(distances)} from the goal", flush=True)
        for left, bottom, right, top in maze.WALLS:
            axes.add_patch(Rectangle((left, bottom), right - left, top - bottom, color="gray"))
        axes.plot(*maze.START, "ko", *maze.GOAL, "k*", markersize=9)
        axes.set(
            title=variant, xlim=(-1.03, 1.03), ylim=(-1.03, 1.03), xticks=[], yticks=[], aspect=1
        )
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
