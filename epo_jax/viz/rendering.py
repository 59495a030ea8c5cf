"""A GIF of one greedy episode."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from PIL import Image

from epo_jax.agents.policy import Policy, check_gene
from epo_jax.data.episodes import HIGHEST_CAP, Step, play_greedily, recorder
from epo_jax.envs import Task
from epo_jax.envs.wrapping import innermost
from epo_jax.run.evaluate import check_count
from epo_jax.run.interrupts import interruptibly
from epo_jax.viz import drawings, robots

Film = tuple[list[Image.Image], np.ndarray]
"""A picture before each step, and each step's reward."""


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
    images, rewards = draw(policy, key, check_gene(policy, gene), frames)
    returns = np.cumulative_sum(rewards, include_initial=True)  # before each step
    first, *rest = (
        drawings.captioned(image, f"step {step}   return {returns[step]:.5g}")
        for step, image in enumerate(images)
    )
    slow = policy.env.observations.image is not None  # a grid moves a whole cell in each step
    first.save(path, "GIF", save_all=True, append_images=rest, duration=100 if slow else 40, loop=0)


def _film(policy: Policy, key: Array, gene: Any, frames: int) -> Film:
    task, space, instance = policy.env, policy.env.observations, policy.env.snapshot.copy
    env, pictures = innermost(task.environment)[0], space.pictures.parts
    stock = type(instance).__module__.startswith("gymnax.")
    renders = hasattr(env, "render") and not (stock and pictures)
    is_robot = hasattr(env, "pose") and hasattr(env, "mj_model")

    @jax.jit
    def record(policy: Policy) -> Any:
        def pick(step: Step) -> Any:
            state = innermost(policy.env.environment, step.env_state)[1]
            if is_robot:
                return jax.vmap(env.pose)(state), step.reward
            return state if renders else step.observation, step.reward

        played, rows = play_greedily(policy, key, 1, gene, frames, recorder(frames, pick))
        return played.length[0], jax.tree.map(lambda x: x[0], rows)

    length, recorded = jax.device_get(interruptibly(lambda: record(policy)))
    rows, rewards = jax.tree.map(lambda x: x[:length], recorded)
    if is_robot:
        return robots.film(env.mj_model, *rows), rewards
    if renders:
        states = (jax.tree.map(lambda x, t=t: x[t], rows) for t in range(length))
        return [_image(env.render(state)) for state in states], rewards
    return _from_observations(task, rows, stock), rewards


def _from_observations(task: Task, rows: Any, stock: bool) -> list[Image.Image]:
    space, scene = task.observations, drawings.SCENES.get(type(task.snapshot.copy).__name__)
    pictures = space.pictures.parts
    if stock and scene:
        return list(map(scene, rows[:, -task.unwrapped.observations.size :]))  # the latest frame
    if pictures and (image := pictures[0].image):
        rows = np.asarray(space.take(pictures[:1], rows))
        return list(map(drawings.picture, rows.reshape(-1, *image) / max(np.abs(rows).max(), 1e-9)))
    return list(map(drawings.bars, rows / np.maximum(np.abs(rows).max(0), 1e-9)))


def _image(drawn: Any) -> Image.Image:
    """From a matplotlib figure, or from pixels."""
    if not hasattr(drawn, "get_figheight"):
        pixels = np.asarray(drawn)
        if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
            raise ValueError(
                f"env.render gives {pixels.dtype} of shape {pixels.shape}. A figure would work, or "
                "uint8 of shape (height, width, 3)."
            )
        return Image.fromarray(pixels)
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    drawn.set_dpi(drawings.SIDE / drawn.get_figheight())
    buffer, size = FigureCanvasAgg(drawn).print_to_buffer()
    pyplot.close(drawn)
    return Image.frombytes("RGBA", size, buffer).convert("RGB")


def _film_on_host(policy: Policy, key: Array, gene: Any, frames: int) -> Film:
    pixels: list[np.ndarray] = []
    policy = policy.replace(env=policy.env.filming(pixels))  # type: ignore[attr-defined]
    with policy.env.session():
        watcher = recorder(frames, lambda step: step.reward)
        rewards = interruptibly(lambda: play_greedily(policy, key, 1, gene, frames, watcher)[1])
    return list(map(_image, pixels[:frames])), np.asarray(rewards[0])
