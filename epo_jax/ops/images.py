"""RAD's augmentations (Laskin et al., arXiv 2004.14990).

Each takes one float image, [height, width, channels], with values from 0 to 1, and a vector of
`DRAWS[name]` uniform numbers. Colour operations treat every three channels as an RGB frame.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

# RGB to luma and two axes of colour (NTSC's YIQ), in which a change of hue is a rotation.
_YIQ = np.array(
    [[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], np.float32
)


def crop(image: Array, draws: Array, reach: int) -> Array:
    """Pad by `reach` pixels, repeating the edge, and cut out a random window of the first size.

    >>> crop(jnp.arange(3.0).reshape(1, 3, 1), jnp.array([0.5, 0.9]), reach=1).ravel().tolist()
    [1.0, 2.0, 2.0]
    """
    shifts = jnp.floor(draws * (2 * reach + 1)).astype(jnp.int32) - reach
    rows, columns = (
        jnp.clip(jnp.arange(size) + shift, 0, size - 1)
        for size, shift in zip(image.shape, shifts, strict=False)
    )
    return image[rows[:, None], columns]


def horizontal_crop(image: Array, draws: Array, reach: int) -> Array:
    return crop(image, jnp.append(jnp.float32(0.5), draws), reach)


def cutout(image: Array, draws: Array) -> Array:
    """Black out a box that spans from an eighth to three eighths of each side."""
    return jnp.where(_box(image, draws), 0.0, image)


def color_cutout(image: Array, draws: Array) -> Array:
    return jnp.where(_box(image, draws), jnp.tile(draws[4:], image.shape[-1] // 3), image)


def flip(image: Array, draws: Array) -> Array:
    """Mirror half of the images, left to right."""
    return jnp.where(draws[0] < 0.5, image[:, ::-1], image)


def rotate(image: Array, draws: Array) -> Array:
    """Turn by 0 to 3 right angles."""
    turns = jnp.floor(4 * draws[0]).astype(jnp.int32)
    return jax.lax.select_n(turns, *(jnp.rot90(image, k) for k in range(4)))


def grayscale(image: Array, draws: Array) -> Array:
    """Take the colour out of three images in ten."""
    gray = jnp.repeat(_frames(image) @ _YIQ[0], 3, axis=-1)
    return jnp.where(draws[0] < 0.3, gray, image)


def random_convolution(image: Array, draws: Array) -> Array:
    """Pass every frame through a 3 × 3 convolution with Glorot-normal weights."""
    kernel = ndtri(jnp.maximum(draws, 1e-7)).reshape(3, 3, 3, 3) * (2 / 54) ** 0.5
    padded = _frames(jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge"))
    height, width, _ = image.shape
    taps = [padded[i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
    return (jnp.concatenate(taps, axis=-1) @ kernel.reshape(27, 3)).reshape(image.shape)


def color_jitter(image: Array, draws: Array) -> Array:
    """Scale brightness, contrast and saturation by up to 40%, and turn the hue by any angle."""
    brightness, contrast, saturation = 0.6 + 0.8 * draws[:3]
    cos, sin = (saturation * f(2 * np.pi * (draws[3] - 0.5)) for f in (jnp.cos, jnp.sin))
    turn = jnp.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], image.dtype)
    frames = _frames(image) @ (np.linalg.inv(_YIQ) @ turn @ _YIQ).T
    mean = frames.mean(axis=(0, 1), keepdims=True)
    return jnp.clip(brightness * (mean + contrast * (frames - mean)), 0, 1).reshape(image.shape)


def _frames(image: Array) -> Array:
    return image.reshape(*image.shape[:2], -1, 3)


def _box(image: Array, draws: Array) -> Array:
    sides = np.array(image.shape[:2], np.float32)
    size = jnp.ceil(sides * (1 + 2 * draws[:2]) / 8)
    corner = jnp.floor(draws[2:4] * (sides - size + 1))
    rows, columns = (jnp.arange(image.shape[axis]) - corner[axis] for axis in (0, 1))
    in_rows, in_columns = (rows >= 0) & (rows < size[0]), (columns >= 0) & (columns < size[1])
    return in_rows[:, None, None] & in_columns[None, :, None]


DRAWS = {
    "cutout": 4,
    "color_cutout": 7,
    "crop": 2,
    "horizontal_crop": 1,
    "grayscale": 1,
    "flip": 1,
    "rotate": 1,
    "random_convolution": 81,
    "color_jitter": 4,
}
"""How many numbers each augmentation takes, in the order in which they are applied."""
