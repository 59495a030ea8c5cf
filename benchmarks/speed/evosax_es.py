"""evosax's OpenES on its own gymnax problem, with all generations in one compiled loop."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import Open_ES
from evosax.problems import GymnaxProblem


class Greedy(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, x, key):
        for _ in range(2):
            x = jnp.tanh(nn.Dense(64)(x))
        return nn.Dense(self.actions)(x).argmax()


def prepare(env: str, population: int, sigma: float):
    problem, key = GymnaxProblem(env, Greedy(gymnax.make(env)[0].num_actions)), jax.random.key(0)
    first = problem.sample(key)
    schedule = optax.constant_schedule(sigma)
    strategy = Open_ES(population, first, optimizer=optax.adam(0.01), std_schedule=schedule)
    params = strategy.default_params

    def generation(index, carry):
        state, statistics, steps = carry
        ask_key, play_key = jax.random.split(jax.random.fold_in(key, index))
        members, state = strategy.ask(ask_key, state, params)
        returns, statistics, _ = problem.eval(play_key, members, statistics)
        state, _ = strategy.tell(key, members, -returns, state, params)
        # Both environments pay 1 or −1 a step, except for the step on which Acrobot succeeds.
        return (
            state,
            statistics,
            steps + (jnp.abs(returns) + (returns < 0) * (returns > -500)).sum(),
        )

    @jax.jit
    def train(generations):
        start = strategy.init(key, first, params), problem.init(key), 0.0
        return jax.lax.fori_loop(0, generations, generation, start)

    return lambda generations: int(jax.block_until_ready(train(generations))[2])
