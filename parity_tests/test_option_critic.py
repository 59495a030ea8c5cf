"""The option-critic's targets and losses, against a torch version written from the formulas."""

import jax
import numpy as np
import pytest
import torch

from epo_jax import Options
from epo_jax.agents.option_critic import Choice
from epo_jax.algorithms.epo.learning import gradients
from epo_jax.algorithms.epo.losses import loss
from epo_jax.algorithms.epo.targets import estimate
from parity_tests.helpers import as_tensors, grads_of, jitter, policy_of, tensor, torch_dense
from tests.helpers import random_batch, tiny

SHAPE, KEY = (16, 16, 1), jax.random.key(0)
SETTINGS = {"num_genes": 1, "value_loss": "mse", "value_range": (-1, 1), "gamma": 0.9}
SETTINGS |= {"normalize_observations": False, "entropy_weight": 0.1, "gae_lambda": 0}


def network(params, observations):
    hidden = torch.tanh(torch_dense(params["torso"]["layer_0"], observations))
    return torch_dense(params["head"], hidden)


def with_options(batch, count):
    rng, steps = np.random.default_rng(1), batch.trajectory
    options = rng.integers(count, size=SHAPE)
    first = np.roll(steps.terminated, 1, axis=0)
    before, option = (np.eye(count, dtype=np.float32)[x] for x in (np.roll(options, 1, 0), options))
    drawn = first | (options != np.roll(options, 1, axis=0))
    choice = Choice(None, before * ~first[..., None], option, drawn)
    return batch.replace(trajectory=steps.replace(extras=choice))


def ours(plan, policy, batch):
    batch, _ = estimate(plan, policy, batch)
    data = batch.replace(scaled_advantage=batch.advantage), KEY, 0
    return batch.target, loss(plan, policy, {}, *data)[0], gradients(plan, policy, {}, *data)[0]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_targets_loss_and_gradient(env, agree):
    options = Options(count=3, cost=0.05, entropy_weight=0.2)
    plan, policy = policy_of(tiny(env, options=options, **SETTINGS))
    policy = policy.replace(params=jitter(policy.params, 0.1))
    batch = with_options(random_batch(policy, SHAPE), 3)
    target, total, grads = jax.jit(ours)(plan, policy, batch)

    params, steps = as_tensors(policy.params), jax.tree.map(tensor, batch.trajectory)
    option, before = (
        x.argmax(-1, keepdim=True) for x in (steps.extras.option, steps.extras.before)
    )

    def heads(observations):
        outputs, q = (network(params[role], observations) for role in ("actor", "critic"))
        choice = torch.distributions.Categorical(logits=outputs[..., -3:])
        v = (choice.probs * q).sum(-1, keepdim=True)
        return outputs[..., :-6].unflatten(-1, (3, -1)), outputs[..., -6:-3].sigmoid(), choice, q, v

    def of(values, index):
        return values.gather(-1, index)[..., 0]

    with torch.no_grad():
        following = torch.cat([steps.observation[1:], steps.next_observation[-1:]])
        _, beta, _, q, v = heads(following)
        wanted = steps.reward + 0.9 * of((1 - beta) * q + beta * v, option) * ~steps.terminated
    policies, beta, choice, q, v = heads(steps.observation)
    outputs = policies.take_along_dim(option[..., None], -2)[..., 0, :]
    if env == "CartPole-v1":
        actions = torch.distributions.Categorical(logits=outputs)
    else:
        normal = torch.distributions.Normal(outputs, params["actor"]["log_deviation"].exp())
        actions = torch.distributions.Independent(normal, 1)
    ratio, advantage = (
        (actions.log_prob(steps.action) - steps.log_prob).exp(),
        wanted - of(q, option),
    )
    surrogate = torch.min(ratio * advantage.detach(), ratio.clamp(0.8, 1.2) * advantage.detach())
    better = (q - v).detach()  # a hundredth of the range (-1, 1) is 1 / 50
    ending = 50 * of(beta * (better + 0.05), before) * steps.extras.before.any(-1)
    choosing = 50 * choice.log_prob(option[..., 0]) * of(better, option) + 0.2 * choice.entropy()
    bonus = 0.1 * actions.entropy() + choosing * steps.extras.drawn
    expected = (advantage**2 - surrogate + ending - bonus).mean()
    expected.backward()
    agree("option-critic", "outputs", (target, total), (wanted, expected))
    agree("option-critic", "gradients", grads, grads_of(params))


def test_one_option_is_ppo():
    plain_plan, plain = policy_of(tiny(**SETTINGS))
    plan, policy = policy_of(tiny(options=Options(count=1), **SETTINGS))
    policy = policy.replace(params=jitter(policy.params, 0.1))

    def without_options(params):
        head = {name: x[..., :2] for name, x in params["actor"]["head"].items()}
        return params | {"actor": params["actor"] | {"head": head}}

    batch = random_batch(plain, SHAPE)
    expected = jax.jit(ours)(
        plain_plan, plain.replace(params=without_options(policy.params)), batch
    )
    target, total, grads = jax.jit(ours)(plan, policy, with_options(batch, 1))
    found = target, total, without_options(grads)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), found, expected)
