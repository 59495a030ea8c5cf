"""The torch package, set up to do a config's work as fast as it can."""

import gymnax
import jax
import numpy as np
import torch
from evolutionary_policy_optimization import EPO, create_agent

from benchmarks.speed.workloads import CONFIGS, OPTIONS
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


def make_trainer(
    config: Config, env: VectorEnv, value_range=(-100.0, 0.0), pool=None, **options
) -> EPO:
    support = {
        "min_value": value_range[0],
        "max_value": value_range[1],
        "num_bins": config.value_bins,
    }
    agent = create_agent(
        dim_state=env.features,
        actor_num_actions=env.actions,
        num_latents=config.num_genes,
        dim_latent=config.gene_size,
        actor_dim=config.actor.width,
        actor_mlp_depth=config.actor.depth,
        critic_dim=config.critic.width,
        critic_mlp_depth=config.critic.depth,
        critic_kwargs={"hl_gauss_loss_kwargs": support | {"warn_out_of_range": False}},
        batch_size=config.num_envs * config.rollout_length // config.minibatches,
        wrap_with_accelerate=False,
        quiet=True,
        # Its default shares refuse an island of fewer than 32 genes.
        latent_gene_pool_kwargs={"frac_natural_selected": 0.5, "frac_tournaments": 0.5}
        | (pool or {}),
        **{"use_critic_ema": False} | options,
    )
    return EPO(agent, config.num_envs // config.num_genes, config.rollout_length)


def prepare(name: str, threads: int):
    jax.config.update("jax_platforms", "cpu")
    torch.set_num_threads(threads)
    config = CONFIGS[name]
    env = VectorEnv(config.env, config.num_envs)
    trainer = make_trainer(config, env, **OPTIONS.get(name, ({}, {}))[1])
    trainer.to("cuda" if torch.cuda.is_available() else "cpu")

    def run(generations: int) -> int:
        env.steps = 0
        for _ in range(generations):
            trainer.agent.learn_from(trainer.gather_experience_from(env), epochs=config.epochs)
        return env.steps

    return run
