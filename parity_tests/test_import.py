"""Agents that the torch package has trained and saved."""

import os

import gymnasium
import jax
import numpy as np
import pytest
import torch
from evolutionary_policy_optimization import EPO, GymnasiumEnvWrapper

import epo_jax
from epo_jax import Config, ConfigError, Network, import_torch
from parity_tests.helpers import normal, randomize, tensor

KINDS = {
    "discrete": ("CartPole-v1", {}),
    "continuous": ("Pendulum-v1", {"critic_kwargs": {"use_regression": True}}),
    "normalised": ("CartPole-v1", {"use_state_norm": True, "num_latents": 1}),
    "sampled": ("Pendulum-v1", {"latent_mode": "fixed", "use_diversity_discr": True}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    agents, folder = {}, tmp_path_factory.mktemp("agents")
    for kind, (name, options) in KINDS.items():
        env = GymnasiumEnvWrapper(gymnasium.make(name))
        agent = env.to_epo_agent(
            dim_latent=6, actor_dim=16, actor_mlp_depth=2, critic_dim=12, critic_mlp_depth=1,
            latent_gene_pool_kwargs={"frac_natural_selected": 0.75, "frac_tournaments": 0.9},
            wrap_with_accelerate=False, quiet=True, **{"num_latents": 4} | options,
        )  # fmt: skip
        randomize(agent.actor), randomize(agent.critic)
        EPO(agent, episodes_per_latent=3, max_episode_length=15)(env, 2, seed=0)
        agent.save(folder / kind)
        agents[kind] = agent, folder / kind
    return agents


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_actions_and_values_for_every_gene(kind, trained, agree):
    (agent, path), name = trained[kind], KINDS[kind][0]
    policy = import_torch(path, name)
    observations = normal(0, 50, policy.env.observations.size)
    for index in range(agent.num_latents):
        gene = normal(index, 6) if kind == "sampled" else index
        which = {"latent": tensor(gene)} if kind == "sampled" else {"latent_id": gene}
        states = tensor(observations)
        actions = agent.get_actor_actions(states, **which)
        if kind == "normalised":  # as its critic is trained, though not as its rollouts call it
            states = agent.state_norm.eval()(states)
        values = agent.get_critic_values(states, **which)
        scale = 2 if name == "Pendulum-v1" else 1
        ours = policy.act(observations, gene=gene)[0], policy.value(observations, gene=gene)
        agree("saved agent", "outputs", (ours[0] + 3, ours[1]), (scale * actions + 3, values))


def test_training_carries_on_from_it(trained):
    policy = import_torch(trained["discrete"][1], "CartPole-v1")
    options = {"init": policy, "progress": False, "devices": jax.devices()[:1]}
    config = Config(env="CartPole-v1", total_steps=1, learning_rate=1e-5)
    after = epo_jax.train(config, jax.random.key(0), **options).policy
    moves = jax.tree.leaves(
        jax.tree.map(lambda a, b: abs(a - b).max(), after.params, policy.params)
    )
    assert min(moves) > 0 and max(moves) < 1e-3
    np.testing.assert_array_equal(after.genes, policy.genes)
    np.testing.assert_allclose(
        after.value(np.zeros(4), gene=0), policy.value(np.zeros(4), gene=0), rtol=0.05
    )

    with pytest.raises(ConfigError, match=r"does not fit the policy in init.*width=16"):
        epo_jax.train(
            Config(env="CartPole-v1", actor=Network(width=9)), jax.random.key(0), **options
        )
    with pytest.raises(ConfigError, match=r"4 features.*6 features"):
        epo_jax.train(Config(env="Acrobot-v1"), jax.random.key(0), **options)


def test_a_file_that_does_not_fit_is_refused(trained):
    with pytest.raises(ConfigError, match=r"has 4 features and 2 discrete.*has 6 features and 3"):
        import_torch(trained["discrete"][1], "Acrobot-v1")
    # Here every shape agrees: two logits, or one Beta's mean and concentration.
    with pytest.raises(ConfigError, match=r"2 discrete.*4 features and 1 continuous"):
        env = gymnasium.make("CartPole-v1")
        env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        import_torch(trained["discrete"][1], env)


def test_pickled_code_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"actor": Payload()}, tmp_path / "code.pt")
    torch.save({"weights": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(ConfigError, match="more than weights"):
        import_torch(tmp_path / "code.pt", "CartPole-v1")
    with pytest.raises(ConfigError, match=r"Agent\.save"):
        import_torch(tmp_path / "other.pt", "CartPole-v1")
    assert not (tmp_path / "ran").exists()
