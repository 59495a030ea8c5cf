"""Solve CartPole with the default settings."""

import jax

import epo_jax

result = epo_jax.train(epo_jax.Config(env="CartPole-v1"), jax.random.key(0))
returns = epo_jax.evaluate(result.policy, jax.random.key(1))
print(f"Greedy return over {len(returns)} episodes: {returns.mean():.1f} of a possible 500")
