"""The master's loss, against a torch version written from the formulas."""

import jax
import numpy as np
import pytest
import torch

from epo_jax import GeneLearning, Master
from epo_jax.algorithms.epo.learning import gradients
from epo_jax.algorithms.epo.losses import loss
from epo_jax.algorithms.epo.targets import estimate
from parity_tests.helpers import as_tensors, grads_of, jitter, policy_of, tensor, torch_dense
from tests.helpers import random_batch, tiny


def network(params, observations, gene):
    """One layer over the observation and the gene, concatenated."""
    torso = params["torso"]
    kernel = torch.cat([torso["layer_0"]["kernel"], torso["gene_offset"]["kernel"]])
    inputs = torch.cat([observations, gene.expand(*observations.shape[:-1], -1)], -1)
    return torch_dense(params["head"], torch.tanh(inputs @ kernel + torso["layer_0"]["bias"]))


def actor(parts, observations, gene):
    mean = network(parts["actor"], observations, parts["genes"][gene])
    return torch.distributions.Normal(mean, parts["actor"]["log_deviation"][gene].exp())


def critic(parts, observations, gene):
    return network(parts["critic"], observations, parts["genes"][gene])[..., 0]


@pytest.mark.parametrize("recenter", [True, False])
def test_loss_and_gradient(recenter, agree):
    master = Master(followers=2, weight=0.7, recenter=recenter, entropy_weight=0.3)
    config = tiny(
        "Pendulum-v1", master=master, gene_learning=GeneLearning(), value_loss="mse",
        value_range=(-1, 1), normalize_observations=False, entropy_weight=0, gamma=0.9,
    )  # fmt: skip
    plan, policy = policy_of(config)
    old = policy.replace(params=jitter(policy.params, 0.1))
    new = old.replace(params=jitter(old.params, 0.03))
    made = random_batch(policy, (16, 4, 4))

    @jax.jit
    def ours(made, key):
        batch = plan.population.relabel(old, made, config.gae_lambda, key)
        batch, _ = estimate(plan, old, batch)
        data = batch.replace(scaled_advantage=batch.advantage), key, 0
        return batch, loss(plan, new, {}, *data)[0], gradients(plan, new, {}, *data)[0]

    batch, total, grads = ours(made, jax.random.key(0))
    rewards = np.asarray(batch.trajectory.reward[0, 0]).tolist()
    followers = [rewards.index(reward) for reward in rewards[4:]]
    assert 0 not in followers and len(set(followers)) == 2

    before, parts = (as_tensors(p.params | {"genes": p.genes}) for p in (old, new))
    expected = 0
    for column, source in enumerate([0, 1, 2, 3, *followers]):
        step = jax.tree.map(lambda x, g=source: tensor(x[:, :, g]), made.trajectory)
        gene, weight, mu = column, 1, torch.ones(())
        advantage, target = (tensor(x[:, :, column]) for x in (batch.advantage, batch.target))
        if column >= 4:
            gene, weight = 0, 0.7
            with torch.no_grad():
                # Within an episode, the next observation is the next step's.
                following = torch.cat([step.observation[1:], step.next_observation[-1:]])
                target = step.reward + 0.9 * critic(before, following, 0) * ~step.terminated
                advantage = target - critic(before, step.observation, 0)
                if recenter:
                    was = actor(before, step.observation, 0).log_prob(step.action).sum(-1)
                    mu = (was - step.log_prob).exp()
        now = actor(parts, step.observation, gene)
        ratio = (now.log_prob(step.action).sum(-1) - step.log_prob).exp()
        surrogate = torch.min(ratio * advantage, ratio.clamp(0.8 * mu, 1.2 * mu) * advantage)
        error = (critic(parts, step.observation, gene) - target) ** 2
        bonus = 0.3 * gene / 3 * now.entropy().sum(-1)
        expected += (weight * (error - surrogate) - bonus).mean() / 6
    expected.backward()
    agree("master", "outputs", total, expected)
    agree("master", "gradients", grads, grads_of(parts))
