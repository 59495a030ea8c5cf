"""Small environments that show one feature each."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from epo_jax import Config, TimeStep


def environment(name: str):
    return Config(env=name).make_env().environment


class NoisySensors:
    """Pendulum, seen through noise. The true readings are privileged."""

    noise = 0.5

    def __init__(self) -> None:
        self.env = environment("Pendulum-v1")
        self.action_space, self.time_limit = self.env.action_space, self.env.time_limit

    def reset(self, key):
        state, readings = self.env.reset(key)
        return state, self.shown(key, readings)

    def step(self, key, state, action):
        state, step = self.env.step(key, state, action)
        return state, step._replace(observation=self.shown(key, step.observation))

    def shown(self, key, readings):
        errors = jax.random.normal(jax.random.fold_in(key, 1), (3,)) * jnp.array([1, 1, 4])
        return {"state": readings + self.noise * errors, "privileged_state": readings}


class Refereed:
    """Pgx's 2048, which ends an episode with a reward of −1 after an illegal move."""

    def __init__(self) -> None:
        self.env = environment("pgx:2048")
        self.action_space, self.observation_space = (
            self.env.action_space,
            self.env.observation_space,
        )

    def reset(self, key):
        return self.env.reset(key)

    def step(self, key, state, action) -> tuple[object, TimeStep]:
        state, step = self.env.step(key, state, action)
        return state, step._replace(info={"illegal": step.reward < 0})


def pole(length) -> dict:
    """CartPole's params for a pole of this half length. The default is 0.5."""
    return {"length": length, "polemass_length": 0.1 * length}


def any_pole(key) -> dict:
    return pole(0.5 * 2 ** jax.random.uniform(key, minval=-2, maxval=3))


MOVES = jnp.array([[0, 0], [-1, 0], [0, 1], [1, 0], [0, -1]])


class Static:
    """A bright square on a screen full of static. It is paid for each step that it is at (3, 6)."""

    action_space = gymnasium.spaces.Discrete(len(MOVES))
    observation_space = gymnasium.spaces.Box(0, 1, (12, 12, 1))
    time_limit = 20

    def reset(self, key):
        place_key, key = jax.random.split(key)
        place = jax.random.randint(place_key, (2,), 1, 11)
        return place, self.shown(key, place)

    def step(self, key, place, action):
        place = jnp.clip(place + MOVES[action], 1, 10)
        return place, TimeStep(self.shown(key, place), (place == jnp.array([3, 6])).all(), False)

    def shown(self, key, place):
        square = (abs(jnp.indices((12, 12)) - place[:, None, None]) <= 1).all(axis=0)
        return jnp.where(square, 1.0, 0.8 * jax.random.uniform(key, (12, 12)))[..., None]


class NoisyScreen:
    """A maze without reward, and a screen that shows pure noise in the cells marked N.

    In the rooms 1, 2 and 3 it shows that room's painting, which is new in every episode.
    """

    rows = (
        "NN...#11",
        "NN.#...1",
        "##.###.#",
        "33...#22",
        "3#.#...2",
    )
    action_space = gymnasium.spaces.Discrete(len(MOVES))
    time_limit = 40

    def __init__(self) -> None:
        self.cells = np.array(list(map(list, self.rows)))
        self.rooms = np.stack([self.cells == room for room in "N123"])

    def reset(self, key):
        place, visits = jnp.array([1, 2]), jnp.zeros(self.cells.shape, jnp.int32)
        paintings = jax.random.normal(key, (3, 16))
        return (place, visits, paintings), self.shown(key, place, paintings)

    def step(self, key, state, action):
        place, visits, paintings = state
        moved = jnp.clip(place + MOVES[action], 0, np.array(self.cells.shape) - 1)
        place = jnp.where(jnp.array(self.cells == "#")[*moved], place, moved)
        visits = visits.at[*place].add(1)
        stays = (self.rooms * visits).sum(axis=(1, 2))
        info = {"paintings": (stays[1:] > 0).sum(), "watching": stays[0] / visits.sum()}
        step = TimeStep(self.shown(key, place, paintings), 0.0, False, info=info)
        return (place, visits, paintings), step

    def shown(self, key, place, paintings):
        pictures = jnp.concatenate([jax.random.normal(key, (1, 16)), paintings])
        screen = jnp.array(self.rooms)[:, *place] @ pictures
        return jnp.concatenate([jnp.zeros(self.cells.shape).at[*place].set(1).ravel(), screen])
