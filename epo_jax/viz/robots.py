"""A MuJoCo model's shapes as flat outlines. This needs no OpenGL, so it works on any server."""

import itertools
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from epo_jax.viz.drawings import SIDE

_PLANE, _FIELD, _SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX, _MESH = range(8)  # mjtGeom
_HIDDEN_GROUPS = 3  # and above: for collisions
_TILT = 0.25  # the camera looks along y, and down by this angle
_VIEW = np.array(
    [[1, 0, 0], [0, np.sin(_TILT), np.cos(_TILT)], [0, np.cos(_TILT), -np.sin(_TILT)]]
)  # to right, up and depth


def film(model: Any, places: np.ndarray, turns: np.ndarray) -> list[Image.Image]:
    """From each geom's position and rotation, [frames, geoms, 3] and [frames, geoms, 3, 3]."""
    shown = (model.geom_type > _FIELD) & (model.geom_group < _HIDDEN_GROUPS)
    geoms = [geom for geom in np.flatnonzero(shown).tolist() if _color(model, geom)[3] > 0]
    moving = [geom for geom in geoms if model.geom_bodyid[geom] > 0] or geoms
    outlines = {geom: _surface(model, geom) for geom in geoms}
    centres = places[:, moving].mean(axis=1)
    distances = np.linalg.norm(places[:, moving] - centres[:, None], axis=-1)
    reach = 1.2 * (distances + model.geom_rbound[moving]).max()
    # The camera stands still if it can, and otherwise follows the robot.
    travel = np.linalg.norm(centres - centres.mean(axis=0), axis=-1).max()
    if travel < 2 * reach:
        centres, reach = np.broadcast_to(centres.mean(axis=0), centres.shape), reach + travel
    floors = places[0, model.geom_type == _PLANE, 2]

    def frame(place: np.ndarray, turn: np.ndarray, centre: np.ndarray) -> Image.Image:
        def pixels(points: np.ndarray) -> np.ndarray:
            return SIDE * (1 + ((points - centre) @ _VIEW.T)[:, :2] * [1, -1] / reach)

        image = Image.new("RGB", (2 * SIDE, 2 * SIDE), "white")
        pen = ImageDraw.Draw(image)
        for line in _grid(centre, reach, floors[0]) if len(floors) else ():
            pen.line(pixels(line).ravel().tolist(), "#cccccc", 2)
        for geom in sorted(geoms, key=lambda geom: -place[geom] @ _VIEW[2]):
            hull = _hull(pixels(place[geom] + outlines[geom] @ turn[geom].T))
            color = tuple(int(255 * x) for x in _color(model, geom)[:3])
            pen.polygon(hull.ravel().tolist(), color, "#333333", 2)
        return image.reduce(2)

    return list(map(frame, places, turns, centres))


def _color(model: Any, geom: int) -> np.ndarray:
    material = model.geom_matid[geom]
    return model.geom_rgba[geom] if material < 0 else model.mat_rgba[material]


def _surface(model: Any, geom: int) -> np.ndarray:
    """Points whose convex hull is the geom, in its own frame."""
    kind, size = model.geom_type[geom], model.geom_size[geom]
    if kind == _MESH:
        start, count = (
            x[model.geom_dataid[geom]] for x in (model.mesh_vertadr, model.mesh_vertnum)
        )
        return model.mesh_vert[start : start + count : max(count // 500, 1)]
    around, up = np.meshgrid(np.linspace(0, 2 * np.pi, 25), np.linspace(-np.pi / 2, np.pi / 2, 13))
    ball = np.stack([np.cos(around) * np.cos(up), np.sin(around) * np.cos(up), np.sin(up)], axis=-1)
    ball = ball.reshape(-1, 3)
    if kind in (_CAPSULE, _CYLINDER):
        end = size[0] * ball * [1, 1, kind == _CAPSULE]
        return np.concatenate([np.add(end, [0, 0, side * size[1]]) for side in (-1, 1)])
    if kind in (_SPHERE, _ELLIPSOID):
        return ball * (size[0] if kind == _SPHERE else size)
    return size * np.array(list(itertools.product((-1, 1), repeat=3)))


def _hull(points: np.ndarray) -> np.ndarray:
    """The points that lie furthest in each of many directions."""
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return points[(points @ np.array([np.cos(angles), np.sin(angles)])).argmax(axis=0)]


def _grid(centre: np.ndarray, reach: float, height: float) -> list[np.ndarray]:
    """Lines that are fixed to the floor, so that a robot is seen to move."""
    marks = reach / 2 * (np.round(2 * centre[:2, None] / reach) + np.arange(-3, 4))
    (left, *_, right), (near, *_, far) = marks
    across = [np.array([[left, y, height], [right, y, height]]) for y in marks[1]]
    return across + [np.array([[x, near, height], [x, far, height]]) for x in marks[0]]
