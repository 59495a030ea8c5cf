from importlib.metadata import version

import jax
import numpy as np
import pytest
from evolutionary_policy_optimization import epo

from epo_jax import Network
from epo_jax.interop import from_torch
from epo_jax.networks import Actor, Critic
from epo_jax.ops.values import ValueRange
from parity_tests.helpers import gradients, normal, randomize, tensor, weights

# features, width, depth, genes, gene size, conditioning
SHAPES = [(4, 64, 2, 8, 32, "film"), (11, 24, 3, 3, 5, "add"), (2, 16, 1, 1, 0, "film")]


class Case:
    def __init__(self, features, width, depth, genes, gene_size, conditioning):
        self.network = Network(torso="lime", width=width, depth=depth, conditioning=conditioning)
        self.observations = normal(0, 7, genes, features)
        self.genes = normal(1, genes, gene_size) if gene_size else None
        self.torch_genes = tensor(self.genes, grad=True) if gene_size else None
        self.arguments = {
            "dim_state": features,
            "dim": width,
            "mlp_depth": depth,
            "dim_latent": gene_size,
            "latent_conditioning": {"film": "film", "add": "concat"}[conditioning],
        }

    def torch_inputs(self):
        latents = None if self.genes is None else self.torch_genes.repeat(7, 1)
        return tensor(self.observations).flatten(0, 1), latents

    def gene_gradient(self):
        return None if self.genes is None else self.torch_genes.grad


def test_the_reference_is_the_pinned_version():
    assert version("evolutionary-policy-optimization") == "0.5.0"


@pytest.mark.parametrize("head", ["categorical", "beta"])
@pytest.mark.parametrize("shape", SHAPES)
def test_actor(shape, head, agree):
    case = Case(*shape)
    theirs = randomize(
        epo.Actor(num_actions=3, action_is_continuous=head == "beta", **case.arguments)
    )
    expected = theirs(*case.torch_inputs())
    actions = expected.sample()
    log_prob, entropy = map(epo.sum_to_batch, (expected.log_prob(actions), expected.entropy()))
    (log_prob + entropy).sum().backward()
    actions = actions.numpy().reshape(7, -1, *actions.shape[1:])

    def objective(params, genes):
        found = Actor(case.network, head, 3).apply({"params": params}, case.observations, genes)
        outputs = found.log_prob(actions).ravel(), found.entropy().ravel(), found.greedy().ravel()
        return (outputs[0] + outputs[1]).sum(), outputs

    params = from_torch.actor_params(weights(theirs))
    grads, outputs = jax.jit(jax.grad(objective, (0, 1), has_aux=True))(params, case.genes)
    agree("actor", "outputs", outputs[:2], (log_prob, entropy))
    np.testing.assert_allclose(outputs[2], epo.mode_action(expected).detach().ravel(), atol=1e-5)
    expected_grads = from_torch.actor_params(gradients(theirs)), case.gene_gradient()
    agree("actor", "gradients", grads, expected_grads)


@pytest.mark.parametrize(
    ("shape", "bins", "low", "high"),
    [(SHAPES[0], 250, 0, 500), (SHAPES[1], 21, -30, 12), (SHAPES[2], 1, -1, 1)],
)
def test_critic(shape, bins, low, high, agree):
    case = Case(*shape)
    support = {"min_value": float(low), "max_value": float(high), "num_bins": max(bins, 2)}
    theirs = epo.Critic(use_regression=bins == 1, hl_gauss_loss_kwargs=support, **case.arguments)
    randomize(theirs)
    targets = np.linspace(low, high, case.observations[..., 0].size, dtype=np.float32)
    expected_loss = theirs.forward_for_loss(*case.torch_inputs(), tensor(targets))
    expected_loss.backward()
    scale = ValueRange(low, high, fixed=True)

    def objective(params, genes):
        outputs = Critic(case.network, bins).apply({"params": params}, case.observations, genes)
        outputs = outputs.reshape(-1, bins)
        loss = scale.loss(outputs, targets).mean()
        return loss, (scale.decode(outputs), loss)

    params = from_torch.critic_params(weights(theirs))
    grads, outputs = jax.jit(jax.grad(objective, (0, 1), has_aux=True))(params, case.genes)
    agree("critic", "outputs", outputs, (theirs(*case.torch_inputs()), expected_loss))
    expected_grads = from_torch.critic_params(gradients(theirs)), case.gene_gradient()
    agree("critic", "gradients", grads, expected_grads)
