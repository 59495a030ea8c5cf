"""rejax's PPO, with its evaluation off. It runs in an environment of its own."""

import functools
import warnings

import jax
import rejax


def prepare(env: str, envs: int, length: int, epochs: int, minibatches: int):
    warnings.simplefilter("ignore")

    @functools.cache
    def trainer(steps: int):
        algorithm = rejax.PPO.create(
            env=env,
            num_envs=envs,
            num_steps=length,
            num_epochs=epochs,
            num_minibatches=minibatches,
            total_timesteps=steps,
            eval_freq=steps,
            skip_initial_evaluation=True,
            learning_rate=8e-4,
            agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        )
        return jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)

    def run(generations: int) -> int:
        steps = generations * envs * length
        jax.block_until_ready(trainer(steps)(jax.random.PRNGKey(0)))
        return steps

    return run
