import jax
import numpy as np
import pytest
import torch
import x_ppo
from ema_pytorch import EMA
from evolutionary_policy_optimization import epo
from hl_gauss_pytorch import HLGaussLoss
from mean_conc_beta import Beta

from epo_jax.algorithms.epo.averaging import moving_average
from epo_jax.ops import distributions, hl_gauss
from epo_jax.ops.advantages import gae
from epo_jax.ops.policy_losses import POLICY_LOSSES, dual_clip, normalize_advantages
from parity_tests.helpers import normal, tensor


def torch_distribution(name, outputs, temperature):
    if name == "Categorical":
        return epo.CategoricalActionDistr()(outputs, temperature)
    if name == "Beta":
        return Beta()(outputs, temperature)
    return torch.distributions.Normal(outputs[..., 0], outputs[..., 1].exp() * temperature**0.5)


@pytest.mark.parametrize("name", ["Categorical", "Beta", "Gaussian"])
def test_distributions(name, agree):
    @jax.jit
    def ours(outputs, temperature, actions, mix):
        def objective(outputs):
            found = getattr(distributions, name)(outputs, temperature)
            values = found.log_prob(actions), found.entropy(), found.greedy()
            return (mix * values[0] + values[1]).sum(), values

        return jax.grad(objective, has_aux=True)(outputs)

    # The wide outputs saturate the Beta's tanh, and so reach its clamps and its leak.
    for seed, (spread, temperature) in enumerate([(1, 1.0), (1, 0.3), (3, 1.0), (3, 2.5)]):
        outputs = spread * normal(seed, 200, 5, *([] if name == "Categorical" else [2]))
        mix = normal(9, 200)
        # In float64, so that only our rounding counts.
        exact = tensor(outputs.astype(float), grad=True)
        expected = torch_distribution(name, exact, temperature)
        actions = expected.sample()
        actions = actions.float().double() if actions.is_floating_point() else actions
        log_prob, entropy = map(epo.sum_to_batch, (expected.log_prob(actions), expected.entropy()))
        (tensor(mix) * log_prob + entropy).sum().backward()

        grad, values = ours(outputs, temperature, actions.numpy(), mix)
        agree(name, "outputs", values, (log_prob, entropy, epo.mode_action(expected)))
        agree(name, "gradients", grad, exact.grad)


@pytest.mark.parametrize(("length", "gamma", "lam"), [(1, 0.9, 0.5), (37, 0.99, 0.95), (512, 1, 1)])
def test_gae(length, gamma, lam, agree):
    rewards, values, next_values = normal(0, 3, length)
    terminated, truncated = normal(1, 2, length) > 1.2
    ended = terminated | truncated
    ended[-1] = True
    next_values = np.where(ended, next_values, np.roll(values, -1))
    # The reference bootstraps through an extra row after each episode that was cut short.
    rows, real = [], []
    for t in range(length):
        real.append(len(rows))
        rows.append((rewards[t], values[t], not terminated[t]))
        if ended[t] and not terminated[t]:
            rows.append((next_values[t], next_values[t], False))
    expected = epo.calc_generalized_advantage_estimate(*tensor(np.float32(rows)).T, gamma, lam)

    found = jax.jit(gae)(rewards, values, next_values, terminated, truncated, gamma, lam)
    agree("GAE", "outputs", found, expected[real])


@pytest.mark.parametrize("name", POLICY_LOSSES)
@pytest.mark.parametrize(
    ("size", "clip", "normalize", "dual"),
    [(9, (0.2,), True, None), (500, (0.1,), False, None), (500, (0.1, 0.3), True, 1.2)],
)
def test_policy_losses(name, size, clip, normalize, dual, agree):
    dual = None if name == "hpo" else dual
    options = {"dual_clip": True, "dual_clip_threshold": dual} if dual else {}
    log_ratio, advantages = 0.3 * normal(0, size), 1 + 3 * normal(1, size)
    log_ratio[0] = 0  # as in a generation's first minibatch
    new = tensor(log_ratio, grad=True)
    expected = getattr(x_ppo, f"{name}_actor_loss")(
        new,
        torch.zeros(size),
        tensor(advantages),
        eps_clip=(clip[0], clip[-1]),
        normalize_advantages=normalize,
        **options,
    )
    expected.sum().backward()

    def objective(log_ratio):
        scaled = normalize_advantages(advantages) if normalize else advantages
        losses = POLICY_LOSSES[name](log_ratio, scaled, *clip)
        losses = dual_clip(losses, scaled, dual) if dual else losses
        return losses.sum(), losses

    grad, losses = jax.jit(jax.grad(objective, has_aux=True))(log_ratio)
    agree(f"{name} loss", "outputs", losses, expected)
    agree(f"{name} loss", "gradients", grad, new.grad)


@pytest.mark.parametrize("bins", [2, 51, 250])
def test_histograms_inside_and_outside_the_support(bins, agree):
    positions = np.linspace(-8, bins + 8, 301, dtype=np.float32)
    expected = HLGaussLoss(0.0, float(bins), bins, warn_out_of_range=False)
    found = np.asarray(jax.jit(hl_gauss.histogram, static_argnums=1)(positions, bins))
    agree("HL-Gauss", "outputs", list(found), list(expected.transform_to_probs(tensor(positions))))


def test_critic_average(agree):
    model = torch.nn.Linear(6, 1, bias=False)
    theirs = EMA(model, beta=0.95, include_online_model=False)
    average, move = np.zeros((1, 6), np.float32), jax.jit(moving_average)
    for step, current in enumerate(normal(0, 400, 1, 6)):
        model.weight.data = tensor(current)
        theirs.update()
        average = move(average, current, step, 0.95)
        agree("critic EMA", "outputs", average, theirs.ema_model.weight)
