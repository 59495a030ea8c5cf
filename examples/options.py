"""Options in FourRooms, from any start, and a map of which one runs where."""

import gymnax
import jax
import numpy as np
from matplotlib.figure import Figure

import epo_jax

PARAMS = {"resample_init_pos": True, "max_steps_in_episode": 100}
CONFIG = epo_jax.Config(
    env="FourRooms-misc", env_params=PARAMS, options=epo_jax.Options(count=4), total_steps=500_000
)


def visits(policy, key, episodes=4096):
    """[rows, columns, options]: the steps that each option takes in each cell."""
    env, params = gymnax.make(CONFIG.env)
    params = params.replace(**PARAMS)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, episodes), params)
    counts, memory, live = np.zeros((13, 13, CONFIG.options.count)), None, np.ones(episodes, bool)
    for step_key in jax.random.split(key, params.max_steps_in_episode):
        action, memory = policy.act(obs, memory)
        np.add.at(counts, tuple(np.asarray(state.pos)[live].T), np.asarray(memory["option"])[live])
        keys = jax.random.split(step_key, episodes)
        obs, state, _, done, *_ = jax.vmap(env.step, (0, 0, 0, None))(keys, state, action, params)
        live &= ~np.asarray(done)
    return counts


if __name__ == "__main__":
    counts = visits(epo_jax.train(CONFIG, jax.random.key(0)).policy, jax.random.key(1))
    busiest = np.ma.masked_where(counts.sum(axis=-1) == 0, counts.argmax(axis=-1))
    axes = Figure(figsize=(3.4, 3.6), layout="constrained").add_subplot(xticks=[], yticks=[])
    axes.imshow(busiest, cmap="tab10", vmin=0, vmax=10)
    axes.set(facecolor="#333333", title="The option that runs most")
    axes.plot(9, 8, "w*", markersize=14)
    axes.figure.savefig("options.png")
