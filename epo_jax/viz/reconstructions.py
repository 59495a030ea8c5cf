"""Frames beside what a decoder makes of them."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from epo_jax.agents.policy import Policy, check_gene
from epo_jax.algorithms.pretrain.losses import Pairs
from epo_jax.algorithms.starting import random_policy
from epo_jax.data.rollout import collect, start_keys, start_rollout
from epo_jax.ops.randomness import checked_key
from epo_jax.run.evaluate import check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STEPS = 32  # of random play, from which each frame is drawn


def plot_reconstructions(policy: Policy, key: Array, frames: int = 8) -> "Figure":
    """Pictures from random play, over their reconstructions by a VAE's or SAC-AE's decoder.

    plot_reconstructions(result.policy, jax.random.key(1)).savefig("frames.png")
    """
    from matplotlib.figure import Figure  # here, since it is slow to import

    check_gene(policy, None)
    check_count("frames", frames)
    if "decoder" not in policy.params:
        raise ValueError("This policy has no decoder. Those of method='vae' and SAC-AE have one.")
    agent: Any = policy.agent
    part = agent.decoder.pictures.parts[0]
    with policy.env.session():
        rows = jax.device_get(_pictures(policy, checked_key(key), int(frames)))

    figure = Figure(figsize=(1.3 * frames + 0.4, 3), layout="constrained")
    grid = figure.subplots(2, frames, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, pictures, label in zip(grid, rows, ("frame", "reconstruction"), strict=True):
        row[0].set_ylabel(label)
        for axes, pixels in zip(row, pictures, strict=True):
            axes.imshow(_in_color(pixels[: part.size].reshape(part.image)))
    return figure


@jax.jit(static_argnums=2)
def _pictures(policy: Policy, key: Array, frames: int) -> tuple[Array, Array]:
    agent: Any = policy.agent
    decoder, player = agent.decoder, random_policy(policy.env)
    start_key, play_key, pick_key = jax.random.split(key, 3)
    keys = start_keys(start_key, (frames, 1), same_starts=False)
    rollout = start_rollout(policy.env, player.agent, player.genome, keys)
    acting = player.agent, player.params, player.genome
    _, steps = collect(policy.env, *acting, rollout, play_key, _STEPS + decoder.gap)
    pairs = Pairs.of(steps, decoder.gap)
    times = jax.random.categorical(pick_key, 100.0 * pairs.counted[:, :, 0], axis=0)
    pairs = jax.tree.map(lambda x: x[times, np.arange(frames), 0], pairs)
    mean, actions = agent.encode(policy.params, pairs.before), agent.actions.encode(pairs.actions)
    pixels = decoder.apply({"params": policy.params["decoder"]}, mean, None, actions).pixels
    truth = decoder.target(agent.observations, pairs.after)
    return truth, jax.nn.sigmoid(pixels) if decoder.logits else pixels


def _in_color(picture: np.ndarray) -> np.ndarray:
    """Grey and RGB as they are, and otherwise a hue for each channel."""
    from matplotlib import colormaps

    channels, picture = picture.shape[-1], np.clip(picture, 0, 1)
    if channels in (1, 3):
        return np.broadcast_to(picture, (*picture.shape[:2], 3))
    return np.clip(picture @ colormaps["hsv"](np.arange(channels) / channels)[:, :3], 0, 1)
