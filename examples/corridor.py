"""An environment of your own: walk to the end of a corridor, from anywhere in its first half."""

import gymnasium
import jax
import jax.numpy as jnp

import epo_jax


class Corridor:
    action_space = gymnasium.spaces.Discrete(2)  # left, right
    time_limit = 50  # the trainer counts the steps
    length = 10

    def reset(self, key):
        position = jax.random.randint(key, (), 0, self.length // 2)
        return position, jnp.array([position])  # the state, and the observation

    def step(self, key, position, action):
        position = jnp.maximum(position + 2 * action - 1, 0)
        arrived = position == self.length
        reward = jnp.where(arrived, 1.0, -0.01)
        return position, epo_jax.TimeStep(jnp.array([position]), reward, terminated=arrived)


CONFIG = epo_jax.Config(env=Corridor(), total_steps=50_000)

if __name__ == "__main__":
    policy = epo_jax.train(CONFIG, jax.random.key(0)).policy
    print(f"Greedy return: {epo_jax.evaluate(policy, jax.random.key(1)).mean():.2f}")
