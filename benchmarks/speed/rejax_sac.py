"""rejax's discrete SAC, with its evaluation off. It learns from the first step, as ours does."""

import functools
import warnings

import jax
import rejax


def prepare(env: str, envs: int, length: int, updates: int, batch: int, buffer: int, width: int):
    warnings.simplefilter("ignore")

    @functools.cache
    def trainer(steps: int):
        algorithm = rejax.SAC.create(
            env=env,
            num_envs=envs,
            num_epochs=updates // length,  # after each step
            batch_size=batch,
            buffer_size=buffer,
            fill_buffer=0,
            total_timesteps=steps,
            eval_freq=steps,
            skip_initial_evaluation=True,
            hidden_layer_sizes=(width, width),
        )
        return jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)

    def run(generations: int) -> int:
        steps = generations * envs * length
        jax.block_until_ready(trainer(steps)(jax.random.PRNGKey(0)))
        return steps

    return run
