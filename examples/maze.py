"""Your own gymnax environment: a maze whose reward leads into a dead end.

The agent is paid, once, for how near the goal it ends up. A cup stands in between and opens
towards it, so each step of the way out earns less. Novelty search finds that way.
"""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import epo_jax

START, GOAL = (0.0, 0.0), (0.0, 0.8)
WALLS = (  # left, bottom, right, top
    (-0.5, 0.2, 0.5, 0.3),
    (-0.5, -0.2, -0.4, 0.3),
    (0.4, -0.2, 0.5, 0.3),
)


@struct.dataclass
class State(environment.EnvState):
    place: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    speed: float = 0.08  # less than a wall is thick
    max_steps_in_episode: int = 60


class Maze(environment.Environment):
    @property
    def default_params(self) -> Params:
        return Params()

    def reset_env(self, key, params):
        return jnp.array(START), State(time=0, place=jnp.array(START))

    def step_env(self, key, state, action, params):
        walls, place = jnp.array(WALLS), state.place
        for axis in range(2):  # one at a time, so that the agent slides along walls
            moved = jnp.clip(place.at[axis].add(params.speed * action[axis]), -1, 1)
            blocked = ((moved > walls[:, :2]) & (moved < walls[:, 2:])).all(axis=1).any()
            place = jnp.where(blocked, place, moved)
        done = state.time + 1 >= params.max_steps_in_episode
        reward = jnp.where(done, -jnp.linalg.norm(place - jnp.array(GOAL)), 0.0)
        return place, State(time=state.time + 1, place=place), reward, done, {}

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (2,))

    def observation_space(self, params):
        return spaces.Box(-1.0, 1.0, (2,))


CONFIG = epo_jax.ESConfig(
    env=Maze(),
    variant="nsr",
    actor=epo_jax.Network(width=16),
    normalize_observations=False,
    generations=1500,
    sigma=0.3,
    learning_rate=0.1,
    test_episodes=1,
    patience=10,
    weight_step=0.1,
)

if __name__ == "__main__":
    result = epo_jax.train(CONFIG, jax.random.key(0))
    print(f"Ends {-result.metrics['best_return'][-1]:.2f} from the goal. The dead end is at 0.60.")
