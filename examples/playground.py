"""A MuJoCo Playground environment, stepped on the device. Needs the `playground` extra."""

import jax

import epo_jax

CONFIG = epo_jax.Config(env="playground:CartpoleBalance", total_steps=500_000)

if __name__ == "__main__":
    result = epo_jax.train(CONFIG, jax.random.key(0))
    print(f"Greedy return: {epo_jax.evaluate(result.policy, jax.random.key(1)).mean():.0f} of 1000")
