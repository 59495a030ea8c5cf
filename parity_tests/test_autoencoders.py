"""SAC, pre-training, RAD's VAE and NDIGO, against torch versions written from the formulas."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, Normal, kl_divergence

from epo_jax import VAE, AddOnState, Augment, Curiosity, Network, PretrainConfig, SACConfig
from epo_jax.addons.ndigo import Belief
from epo_jax.algorithms import EPO, SAC, Pretrain
from epo_jax.algorithms.epo.learning import gradients
from epo_jax.algorithms.epo.losses import _views, loss
from epo_jax.algorithms.pretrain.losses import LOSSES, Pairs
from epo_jax.algorithms.sac import losses as sac
from epo_jax.data.replay import Steps
from epo_jax.ops.randomness import noise
from parity_tests.helpers import as_tensors, grads_of, jitter, normal, tensor, torch_dense
from tests.helpers import context_of, random_batch, tiny

CATCH, KEY = "Catch-bsuite", jax.random.key(0)
NETWORK = Network(width=8, depth=1, layer_norm=False, encoder="conv", latents=6)


def first_state(trainer):
    return jax.eval_shape(trainer.init, np.zeros(2, np.uint32))


def mlp(params, x):
    return torch_dense(params["layer_1"], F.silu(torch_dense(params["layer_0"], x)))


def network(params, x):
    return torch_dense(params["head"], torch.tanh(torch_dense(params["torso"]["layer_0"], x)))


def encode(params, features, image=(10, 5)):
    layer = params["encoder"]
    kernel = layer["kernel_0"].permute(3, 2, 0, 1)
    maps = F.conv2d(features.reshape(-1, 1, *image), kernel, layer["bias_0"]).relu()
    return torch_dense(
        params["latents"], maps.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1)
    )


def decode(params, latents):
    maps = torch_dense(params["maps_0"], torch_dense(params["hidden"], latents).relu()).relu()
    maps, kernel = maps.reshape(-1, 8, 3, 16).permute(0, 3, 1, 2), params["kernel_0_0"]
    pixels = F.conv_transpose2d(maps, kernel.permute(3, 2, 0, 1), params["bias_0_0"])
    return pixels.reshape(*latents.shape[:-1], 50)


def posterior(params, mean):
    return Normal(mean, ((mlp(params["log_variance"], mean) - 4) / 2).exp())


def sample(latents, key=KEY):
    return latents.loc + latents.scale * tensor(noise(jax.random.normal, key, latents.loc.shape))


def prior_kl(latents):
    return kl_divergence(latents, Normal(0.0, 1.0)).sum(-1)


@pytest.mark.parametrize("decoder", [None, "deterministic", "variational"])
def test_sac(decoder, agree):
    shape = NETWORK if decoder else Network(width=8, depth=1, layer_norm=False)
    settings = {"normalize_observations": False, "gamma": 0.9, "latent_weight": 0.01}
    config = SACConfig(env=CATCH, actor=shape, critic=shape, decoder=decoder, **settings)
    trainer = SAC.create(config, 1, 2**32)
    agent, weights = trainer.new_agent, jitter(first_state(trainer).policy.params, 0.2)
    slow = jitter(weights, 0.05)
    actions, ended = np.arange(32) % 3, np.arange(32) % 5 == 0
    steps = Steps(normal(0, 32, 50), actions, normal(1, 32), normal(2, 32, 50), ended, actions < 3)

    @jax.jit
    def ours(weights):
        target = sac.targets(trainer.config, agent, weights, slow, 0.3, steps)
        inputs = weights, trainer.config, agent, 0.3, steps, target, KEY
        (total, _), grads = jax.value_and_grad(sac.loss, has_aux=True)(*inputs)
        return (target, total), grads

    found, grads = ours(weights)
    params, slow, steps = as_tensors(weights), as_tensors(slow), jax.tree.map(tensor, steps)

    def features(params, observation):
        return encode(params["encoder"], observation) if decoder else observation

    def critics(params, x):
        return [network(params["critic"][name], x) for name in ("q_0", "q_1")]

    with torch.no_grad():
        after = Categorical(
            logits=network(params["actor"], features(params, steps.next_observation))
        )
        least = torch.min(*critics(slow, features(slow, steps.next_observation)))
        value = (after.probs * (least - 0.3 * after.logits)).sum(-1)
        target = steps.reward + 0.9 * value * ~steps.terminated
    x = features(params, steps.observation)
    policy, qs = Categorical(logits=network(params["actor"], x.detach())), critics(params, x)
    expected = sum(F.mse_loss(q[range(32), actions], target) for q in qs)
    expected += (policy.probs * (0.3 * policy.logits - torch.min(*qs).detach())).sum(-1).mean()
    if decoder:
        penalty = x.square().sum(-1) / 2
        if decoder == "variational":
            latents = posterior(params["decoder"], x)
            x, penalty = sample(latents), prior_kl(latents)
        expected += (
            F.mse_loss(decode(params["decoder"], x), steps.observation) + penalty.mean() / 100
        )
    expected.backward()
    agree("SAC-AE" if decoder else "SAC", "outputs", found, (target, expected))
    agree("SAC-AE" if decoder else "SAC", "gradients", grads, grads_of(params))


@pytest.mark.parametrize("method", ["vae", "inverse"])
def test_pretraining(method, agree):
    config = PretrainConfig(env=CATCH, actor=NETWORK, method=method, gap=2, prior_weight=0.5)
    trainer = Pretrain.create(config, 1, 2**32)
    policy = first_state(trainer).policy
    weights, steps = jitter(policy.params, 0.1), random_batch(policy, (8, 6, 1)).trajectory

    @jax.jit
    def ours(weights):
        inputs = weights, trainer.config, trainer.new_agent, Pairs.of(steps, 2), KEY
        return jax.value_and_grad(LOSSES[method], has_aux=True)(*inputs)

    (total, _), grads = ours(weights)
    params, steps = as_tensors(weights), jax.tree.map(tensor, steps)
    before, after = encode(params["encoder"], steps.observation), steps.next_observation[1:]
    actions, counted = (
        torch.stack([steps.action[:-1], steps.action[1:]], -1),
        ~steps.terminated[:-1],
    )
    assert not counted.all()
    if method == "vae":
        latents = posterior(params["decoder"], before)
        inputs = torch.cat([sample(latents)[:-1], F.one_hot(actions, 3).flatten(-2)], -1)
        errors = F.binary_cross_entropy_with_logits(
            decode(params["decoder"], inputs), after.clamp(0, 1), reduction="none"
        )
        each = errors.sum(-1) + 0.5 * prior_kl(latents)[:-1]
    else:
        both = torch.cat([before[:-1], encode(params["encoder"], after)], -1)
        guess = Categorical(logits=mlp(params["inverse"], both).unflatten(-1, (2, 3)))
        each = -(guess.log_prob(actions) + 0.01 * guess.entropy()).mean(-1)
    each[counted].mean().backward()
    agree("pre-training", "outputs", total, each[counted].mean())
    agree("pre-training", "gradients", grads, grads_of(params))


def test_rad_with_a_vae(agree):
    settings = {"num_genes": 1, "value_loss": "mse", "value_range": (-1, 1), "entropy_weight": 0}
    vae = VAE(weight=0.7, prior_weight=0.02, agreeing=4)
    config = tiny(CATCH, actor=NETWORK, critic=NETWORK, augment=Augment(), vae=vae, **settings)
    plan = EPO.create(config, 1, 2**32)
    state = first_state(plan)
    weights = jitter(state.policy.params | {"vae": state.shared.addons["vae"].params}, 0.1)
    params = {name: weights[name] for name in state.policy.params}
    policy = state.policy.replace(agent=plan.new_agent, params=params, env=plan.env, fittest=0)
    addons = {"augment": AddOnState(), "vae": AddOnState(weights["vae"])}
    batch = random_batch(policy, (32, 1)).replace(aux=dict.fromkeys(addons))

    @jax.jit
    def ours(policy):
        inputs = plan, policy, addons, batch, KEY, 0
        views = _views(plan, policy, batch, KEY, context_of(policy))
        return [x.trajectory.observation for x, _ in views], loss(*inputs)[0], gradients(*inputs)[0]

    views, total, grads = ours(policy)
    assert np.abs(views[0] - views[1]).max() > 1
    params, views, batch = as_tensors(weights), tensor(views), jax.tree.map(tensor, batch)
    mean, steps = encode(params["encoder"], views), batch.trajectory
    mixed = Categorical(probs=network(params["actor"], mean).softmax(-1).mean(0))
    ratio, advantage = (mixed.log_prob(steps.action) - steps.log_prob).exp(), batch.advantage
    expected = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    expected += (network(params["critic"], mean)[..., 0] - batch.target).square().mean()
    latents = posterior(params["vae"], mean)
    pixels = decode(
        params["vae"], sample(latents, jax.random.fold_in(jax.random.fold_in(KEY, 2), 1))
    )
    expected += 2 * (0.7 * F.mse_loss(pixels, views) + 0.02 * prior_kl(latents).mean())
    first, second = (Normal(latents.loc[i, ..., :4], latents.scale[i, ..., :4]) for i in range(2))
    expected += 0.1 * kl_divergence(first, second).sum(-1).mean()
    expected.backward()
    agree("RAD with a VAE", "outputs", total, expected)
    agree("RAD with a VAE", "gradients", grads, grads_of(params))


def test_ndigo(agree):
    curiosity = Curiosity(method="ndigo", width=5, belief_size=7, horizon=3)
    plan = EPO.create(
        tiny(curiosity=curiosity, num_genes=1, normalize_observations=False), 1, 2**32
    )
    state = first_state(plan)
    weights = jitter(state.shared.addons["curiosity"].params)
    policy = state.policy.replace(agent=plan.new_agent, env=plan.env)
    steps = random_batch(policy, (9, 6, 1)).trajectory
    steps = steps.replace(time=1 - np.roll(steps.terminated, 1, axis=0))
    ndigo, start = (
        curiosity._ndigo(context_of(policy)),
        Belief(normal(1, 6, 1, 7), normal(2, 6, 1, 2)),
    )

    @jax.jit
    def ours(weights):
        gain, beliefs, last = ndigo.gain(weights, start, steps)
        return gain, last.state, *jax.value_and_grad(ndigo.loss)(weights, beliefs, steps)

    *found, grads = ours(weights)
    params, steps = as_tensors(weights), jax.tree.map(tensor, steps)
    cell, actions = params["belief"], F.one_hot(steps.action, 2).float()
    belief, previous, guesses, errors = tensor(start.state), tensor(start.action), {}, {}
    for t in range(9):
        going = steps.time[t, ..., None]
        inputs = torch.cat(
            [mlp(params["features"]["mlp"], steps.observation[t]), previous * going], -1
        )
        kernels = cell["input"]["kernel"].T, cell["kernel"].T, cell["input"]["bias"], cell["bias"]
        belief = torch.gru_cell(inputs[:, 0], (belief * going)[:, 0], *kernels)[:, None]
        previous = actions[t]
        for k in range(1, min(3, 9 - t) + 1):
            guesses[t, k] = mlp(params[f"head_{k}"], torch.cat([belief, *actions[t : t + k]], -1))
            error = (guesses[t, k] - steps.next_observation[t + k - 1]).square().mean(-1)
            errors[t, k] = error * ~steps.terminated[t : t + k - 1].any(0)

    def gain(t):
        """The difference of the two errors, averaged over outcomes that lie around b(t)'s guess."""
        outcomes = guesses[t, 1] + torch.tensor([-0.5, 0.5]).reshape(2, 1, 1, 1)
        earlier, informed = ((x - outcomes).square() for x in (guesses[t - 1, 2], guesses[t, 1]))
        return (earlier - informed).mean((0, -1)) * steps.time[t]

    gains = [gain(t) for t in range(1, 9)]
    expected = sum(errors.values()).mean() / 27
    expected.backward()
    agree("NDIGO", "outputs", found, [torch.stack([0 * gains[0], *gains]), belief, expected])
    agree("NDIGO", "gradients", grads, grads_of(params))
