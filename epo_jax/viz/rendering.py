"""A GIF of one greedy episode."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from PIL import Image

from epo_jax.agents.policy import Policy, check_gene
from epo_jax.data.episodes import HIGHEST_CAP, recorder
from epo_jax.run.evaluate import check_count, play_greedily
from epo_jax.run.interrupts import interruptibly
from epo_jax.viz import drawings


def render(
    policy: Policy, key: Array, path: str | os.PathLike[str], gene: Any = None, frames: int = 500
) -> None:
    """Draw the first `frames` steps of an episode.

    render(result.policy, jax.random.key(0), "policy.gif")
    """
    check_count("frames", frames)
    if Path(path).suffix.lower() not in ("", ".gif"):
        raise ValueError(f"{path} would hold a GIF. A name that ends in .gif would work.")
    policy, frames = policy.replace(env=policy.env.current()), min(frames, HIGHEST_CAP)
    draw = _film_on_host if policy.env.on_host else _film
    first, *rest = draw(policy, key, check_gene(policy, gene), frames)
    slow = policy.env.observations.image is not None  # a grid moves a whole cell in each step
    first.save(path, "GIF", save_all=True, append_images=rest, duration=100 if slow else 40, loop=0)


def _film(policy: Policy, key: Array, gene: Any, frames: int) -> list[Image.Image]:
    space, env = policy.env.observations, policy.env.snapshot.copy
    scene = drawings.SCENES.get(type(env).__name__) if "gymnax" in type(env).__module__ else None
    renders = policy.env.params is not None and hasattr(env, "render") and not space.image

    @jax.jit
    def record(policy: Policy) -> Any:
        watcher = recorder(
            frames, lambda step: (step.observation, step.env_state if renders else None)
        )
        played, rows = play_greedily(policy, key, 1, gene, frames, watcher)
        return played.length[0], jax.tree.map(lambda x: x[0], rows)

    length, (observations, states) = jax.device_get(interruptibly(lambda: record(policy)))
    observations = observations[:length]
    if renders:
        steps = (jax.tree.map(lambda x, t=t: x[t], states) for t in range(len(observations)))
        return [_from_figure(env, state, policy.env.params) for state in steps]
    if scene:
        return list(map(scene, observations))
    if space.image:
        pictures = observations.reshape(-1, *space.image) / max(np.abs(observations).max(), 1e-9)
        return list(map(drawings.picture, pictures))
    return list(map(drawings.bars, observations / np.maximum(np.abs(observations).max(0), 1e-9)))


def _from_figure(env: Any, state: Any, params: Any) -> Image.Image:
    """gymnax's `render` returns a pyplot figure and its axes."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure, _ = env.render(state, params)
    figure.set_dpi(drawings.SIDE / figure.get_figheight())
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    pyplot.close(figure)
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def _film_on_host(policy: Policy, key: Array, gene: Any, frames: int) -> list[Image.Image]:
    with policy.env.host.filmed() as env:  # type: ignore[attr-defined]
        observation, _ = env.reset(seed=int(jax.random.bits(key)))
        images: list[Image.Image] = []
        memory, reward, ended = None, 0.0, [False]
        while len(images) < frames and not any(ended):
            images.append(Image.fromarray(env.render()))
            action, memory = policy.act(
                observation, memory, gene=gene, reward=np.asarray(reward).item()
            )
            observation, reward, *ended, _ = env.step(action)
    return images
