"""The torch package, set up to do a config's work as fast as it can."""

import time

import gymnax
import jax
import numpy as np
import torch
from evolutionary_policy_optimization import EPO, create_agent

from epo_jax import Config


class VectorEnv:
    """gymnax behind the package's vector interface: all workers step in one compiled call."""

    def __init__(self, name: str, num_envs: int) -> None:
        env, params = gymnax.make(name)
        self.num_envs, self.steps = num_envs, 0
        self.actions = env.num_actions
        keys = jax.random.split(jax.random.key(0), num_envs)
        observations, self.states = jax.vmap(env.reset)(keys)
        self.features = observations.shape[-1]

        @jax.jit
        def reset(states, worker, seed):
            observation, state = env.reset(jax.random.key(seed), params)
            return observation, jax.tree.map(lambda x, y: x.at[worker].set(y), states, state)

        self._reset = reset
        self._step = jax.jit(
            lambda s, a: jax.vmap(env.step_env, (0, 0, 0, None))(keys, s, a, params)
        )

    def reset_one(self, worker, seed=None):
        observation, self.states = self._reset(self.states, worker, seed or 0)
        return np.array(observation), None

    def step_batch(self, actions, worker_ids):
        padded = np.zeros(self.num_envs, np.int32)
        padded[worker_ids] = actions
        observations, self.states, rewards, terminated, _ = self._step(self.states, padded)
        self.steps += len(worker_ids)
        outcome = [np.asarray(x)[worker_ids] for x in (observations, rewards, terminated)]
        return *outcome, np.zeros(len(worker_ids), bool)


def steps_per_second(config: Config, threads: int, cycles: int, **options) -> float:
    """The rate over `cycles` of gathering and learning, after one that is not timed."""
    torch.set_num_threads(threads)
    env = VectorEnv(config.env, config.num_envs)
    agent = create_agent(
        dim_state=env.features,
        actor_num_actions=env.actions,
        num_latents=config.num_genes,
        dim_latent=config.gene_size,
        actor_dim=config.actor.width,
        actor_mlp_depth=config.actor.depth,
        critic_dim=config.critic.width,
        critic_mlp_depth=config.critic.depth,
        critic_kwargs={
            "hl_gauss_loss_kwargs": {
                "min_value": -100.0,
                "max_value": 0.0,
                "num_bins": config.value_bins,
                "warn_out_of_range": False,
            }
        },
        batch_size=config.num_envs * config.rollout_length // config.minibatches,
        wrap_with_accelerate=False,
        quiet=True,
        # Its default shares refuse a pool of fewer than 32 genes.
        **{"latent_gene_pool_kwargs": {"frac_natural_selected": 0.5}, "use_critic_ema": False}
        | options,
    )
    trainer = EPO(agent, config.num_envs // config.num_genes, config.rollout_length)
    for cycle in range(cycles + 1):
        if cycle == 1:
            env.steps, began = 0, time.perf_counter()
        agent.learn_from(trainer.gather_experience_from(env), epochs=config.epochs)
    return env.steps / (time.perf_counter() - began)
