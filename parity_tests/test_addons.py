import math

import jax
import pytest
import torch
from evolutionary_policy_optimization import epo
from torch.nn import functional

from epo_jax import SPR, Diversity, Network
from epo_jax.addons.protocol import AddOnState
from epo_jax.agents.protocol import AgentOutput
from epo_jax.data.batch import Batch
from epo_jax.interop import from_torch
from epo_jax.ops.values import ValueRange
from parity_tests.helpers import gradients, normal, policy_of, randomize, tensor, weights
from parity_tests.layouts import discriminator_params, predictor_params
from tests.helpers import context_of, random_batch, tiny


@pytest.mark.parametrize(
    ("env", "sampled", "gap", "width", "depth"),
    [
        ("CartPole-v1", False, 0, 16, 1),
        ("CartPole-v1", False, 1, 64, 2),
        ("CartPole-v1", True, 1, 24, 3),
        ("Pendulum-v1", True, 0, 8, 2),
    ],
)
def test_discriminator_and_its_reward(env, sampled, gap, width, depth, agree):
    addon = Diversity(time_gap=gap, width=width, depth=depth, weight=0.5)
    _, policy = policy_of(tiny(env, sampled_latents=sampled, normalize_observations=False))
    steps = random_batch(policy, (5, 3, policy.num_genes)).trajectory
    outputs = (
        {"dim_latent": 4, "dim_action": policy.env.actions.size} if sampled else {"num_latents": 4}
    )
    theirs = epo.DiversityDiscr(
        policy.env.observations.size, dim=width, depth=depth, time_gap=gap,
        action_is_continuous=env == "Pendulum-v1", **outputs,
    )  # fmt: skip
    randomize(theirs)
    inputs = map(tensor, (steps.observation, steps.next_observation, steps.action))
    guesses = theirs(*inputs)
    if sampled:
        errors = functional.mse_loss(guesses, tensor(steps.latent), reduction="none").mean(-1)
    else:
        genes = torch.arange(4).expand(5, 3, 4)
        errors = functional.cross_entropy(guesses.movedim(-1, 1), genes, reduction="none")
    errors.mean().backward()

    def objective(params):
        state, context = AddOnState(params, 1), context_of(policy)
        bonus = addon.on_rollout(state, steps, None, context).rewards
        return addon.loss(state, Batch.of(steps, {}), None, None, context), bonus

    grads, bonus = jax.jit(jax.grad(objective, has_aux=True))(discriminator_params(weights(theirs)))
    agree("discriminator", "outputs", bonus, 0.5 * (math.log(policy.num_genes) - errors))
    agree("discriminator", "gradients", grads, discriminator_params(gradients(theirs)))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_spr(env, agree):
    network = Network(torso="lime", width=12, depth=1)
    config = tiny(env, actor=network, continuous_head="beta", normalize_observations=False)
    _, policy = policy_of(config)
    steps, hidden = random_batch(policy, (9, 4)).trajectory, normal(0, 9, 4, 12)
    size, continuous = policy.env.actions.size, env == "Pendulum-v1"
    actor = epo.Actor(policy.env.observations.size, size, 12, 1, None, 4, continuous)
    theirs = randomize(epo.HiddenSpr(actor, 12, size))

    flat = jax.tree.map(lambda x: tensor(x).flatten(0, 1), steps)
    state = tensor(hidden, grad=True)
    predicted = theirs.predict(state.flatten(0, 1), flat.action)
    target = theirs.target(flat.next_observation, tensor(policy.genes).repeat(9, 1))
    expected = (2 - functional.cosine_similarity(predicted, target))[~flat.terminated].mean()
    expected.backward()

    average = {
        "torso": from_torch.actor_params(weights(theirs.target_actor))["torso"],
        "projection": from_torch.dense(weights(theirs), "target_proj"),
    }

    def objective(params, hidden):
        state, outputs = AddOnState(params, average), AgentOutput(None, None, hidden, {})
        return SPR().loss(state, Batch.of(steps, {}), outputs, None, context_of(policy))

    params = predictor_params(weights(theirs))
    loss, grads = jax.jit(jax.value_and_grad(objective, (0, 1)))(params, hidden)
    assert steps.terminated.any()
    agree("SPR", "outputs", loss, expected)
    agree("SPR", "gradients", grads, (predictor_params(gradients(theirs)), state.grad))


@pytest.mark.parametrize(("bins", "classic"), [(1, True), (1, False), (40, False)])
def test_value_clipping(bins, classic, agree):
    low, high = (-1.0, 1.0) if bins == 1 else (-5.0, 5.0)
    support = {"min_value": low, "max_value": high, "num_bins": max(bins, 2)}
    theirs = epo.Critic(2, 4, 1, use_regression=bins == 1, hl_gauss_loss_kwargs=support)
    outputs, old, targets = 2 * normal(0, 300, bins), normal(1, 300), 1.5 * normal(2, 300)
    exact = tensor(outputs, grad=True)
    theirs.forward = lambda *_, **__: exact[:, 0] if bins == 1 else exact
    expected = theirs.forward_for_loss(
        None, None, tensor(targets), tensor(old), True, 0.4, not classic
    )
    expected.backward()

    def objective(outputs):
        return ValueRange(low, high, True).clipped_loss(outputs, targets, old, 0.4, classic).mean()

    loss, grad = jax.jit(jax.value_and_grad(objective))(outputs)
    agree("value clipping", "outputs", loss, expected)
    agree("value clipping", "gradients", grad, exact.grad)
