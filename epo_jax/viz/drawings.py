"""One frame of an episode, drawn from its observation."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

SIDE = 320
_CAPTION = 220, 22  # its least width, and its height
_INK, _BLUE, _RED = "#333333", "#1f77b4", "#d62728"
_CHANNELS = np.array([
    [255, 255, 255], [255, 127, 14], [44, 160, 44], [31, 119, 180], [214, 39, 40],
    [148, 103, 189], [227, 119, 194], [188, 189, 34], [23, 190, 207], [140, 86, 75],
])  # fmt: skip


class _Canvas:
    """A square from −1 to 1, with y upwards."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (2 * SIDE, 2 * SIDE), "white")
        self.pen = ImageDraw.Draw(self.image)

    def line(self, points: list[tuple[float, float]], color: str, width: float) -> None:
        pixels = [(SIDE * (1 + x), SIDE * (1 - y)) for x, y in points]
        self.pen.line(pixels, color, round(SIDE * width), joint="curve")

    def dot(self, x: float, y: float, color: str, radius: float) -> None:
        self.pen.circle((SIDE * (1 + x), SIDE * (1 - y)), SIDE * radius, color)

    def done(self) -> Image.Image:
        return self.image.reduce(2)  # which smooths the edges


def _cart_pole(observation: np.ndarray) -> Image.Image:
    canvas, x, angle = _Canvas(), observation[0] / 2.6, observation[2]
    canvas.line([(-1, -0.4), (1, -0.4)], _INK, 0.01)
    canvas.line([(x - 0.15, -0.33), (x + 0.15, -0.33)], _BLUE, 0.14)
    canvas.line([(x, -0.3), (x + 0.8 * math.sin(angle), 0.8 * math.cos(angle) - 0.3)], _RED, 0.04)
    return canvas.done()


def _arm(angles: list[float], length: float, goal: float | None = None) -> Image.Image:
    """Links from the centre, each at an angle from straight up."""
    canvas, joints = _Canvas(), [(0.0, 0.0)]
    for angle in angles:
        x, y = joints[-1]
        joints.append((x - length * math.sin(angle), y + length * math.cos(angle)))
    if goal is not None:
        canvas.line([(-1, goal), (1, goal)], _INK, 0.01)
    canvas.line(joints, _BLUE, 0.07)
    for joint in joints:
        canvas.dot(*joint, _RED, 0.05)
    return canvas.done()


def _acrobot(observation: np.ndarray) -> Image.Image:
    upper, lower = np.arctan2(observation[[1, 3]], observation[[0, 2]])
    return _arm([math.pi + upper, math.pi + upper + lower], 0.45, goal=0.45)


def _mountain_car(observation: np.ndarray) -> Image.Image:
    def place(position: float) -> tuple[float, float]:
        return (position + 0.3) / 0.9, 0.5 * math.sin(3 * position)

    canvas, (x, y), flag = _Canvas(), place(observation[0]), place(0.5)
    canvas.line(list(map(place, np.linspace(-1.2, 0.6, 60))), _INK, 0.01)
    canvas.line([flag, (flag[0], flag[1] + 0.2)], _RED, 0.02)
    canvas.dot(x, y + 0.07, _BLUE, 0.06)
    return canvas.done()


SCENES: dict[str, Callable[[np.ndarray], Image.Image]] = {
    "CartPole": _cart_pole,
    "Pendulum": lambda observation: _arm([math.atan2(observation[1], observation[0])], 0.7),
    "Acrobot": _acrobot,
    "MountainCar": _mountain_car,
    "ContinuousMountainCar": _mountain_car,
}
"""By the name of the gymnax class."""


def picture(pixels: np.ndarray) -> Image.Image:
    """[height, width, channels] from 0 to 1: three channels as RGB, else a colour for each."""
    channels = pixels.shape[-1]
    colors = 255 * np.eye(3) if channels == 3 else np.resize(_CHANNELS, (channels, 3))
    image = Image.fromarray(np.clip(np.abs(pixels) @ colors, 0, 255).astype(np.uint8))
    zoom = max(SIDE // max(image.size), 1)
    return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)


def captioned(image: Image.Image, text: str) -> Image.Image:
    """With a line of text on a strip above it."""
    width = max(image.width, _CAPTION[0])
    framed = Image.new("RGB", (width, image.height + _CAPTION[1]), "white")
    framed.paste(image, ((width - image.width) // 2, _CAPTION[1]))
    ImageDraw.Draw(framed).text((6, 3), text, _INK, font_size=14)
    return framed


def bars(values: np.ndarray) -> Image.Image:
    """A bar for each number from −1 to 1."""
    canvas, width = _Canvas(), 1.8 / len(values)
    canvas.line([(-1, 0), (1, 0)], _INK, 0.005)
    for index, value in enumerate(values):
        x = (index + 0.5) * width - 0.9
        canvas.line([(x, 0), (x, 0.9 * value)], _BLUE, max(0.8 * width, 0.005))
    return canvas.done()
