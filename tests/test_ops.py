import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from epo_jax import Evolution
from epo_jax.algorithms import EPO
from epo_jax.algorithms.optimizers import make_optimizer
from epo_jax.ops import distributions, genetics
from epo_jax.ops.linalg import matmul
from epo_jax.ops.policy_losses import POLICY_LOSSES, normalize_advantages
from epo_jax.ops.randomness import partitions
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from tests.helpers import tiny

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", POLICY_LOSSES)
@pytest.mark.parametrize("advantages", [[2.0], [0.0] * 5, [77.7] * 333])
def test_equal_advantages_give_no_gradient(name, advantages):
    def loss(log_ratio):
        return POLICY_LOSSES[name](log_ratio, normalize_advantages(jnp.array(advantages))).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(jnp.full(len(advantages), 0.1)), 0)


def test_running_moments_are_those_of_all_rows_far_from_zero():
    rng = np.random.default_rng(0)
    batches = [rng.normal(1e4 + i, [1, 0.1, 0], (50 + i, 3)).astype(np.float32) for i in range(4)]
    seen = RunningMoments.guess(batches[0][:2])
    for batch in batches:
        seen = jax.jit(RunningMoments.update)(seen, batch)
    rows = np.concatenate(batches).astype(float)
    np.testing.assert_allclose(seen.mean, rows.mean(axis=0), rtol=2e-7)
    np.testing.assert_allclose(seen.variance, rows.var(axis=0), rtol=2e-3)


@pytest.mark.parametrize("shape", [(1, 9, 3), (7, 4, 70), (7, 70, 4), (7, 70, 80)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_every_arrangement_of_a_product_has_the_plain_gradients(shape, dtype, tolerance):
    rng = np.random.default_rng(0)
    rows, kernel = (np.float32(rng.normal(size=size)) for size in (shape[:2], shape[1:]))

    def measure(product):
        return jax.jit(jax.grad(lambda *x: jnp.square(product(*x)).sum(), (0, 1)))(rows, kernel)

    for found, plain in zip(
        measure(lambda *x: matmul(*x, dtype)), measure(jnp.matmul), strict=True
    ):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, plain, atol=tolerance * np.abs(plain).max())


@pytest.mark.parametrize("size", [(5, 3), (70, 80)])
def test_a_product_differentiates_in_any_order_of_modes(size):
    rng = np.random.default_rng(0)
    rows, kernel = (np.float32(rng.normal(size=s) / 9) for s in ((2, 3, size[0]), size))

    def measure(product):
        def loss(scale, rows):
            return jnp.tanh(product(scale[0] * rows, jnp.sin(scale[1] * kernel))).sum()

        def batched(scale):
            return jax.vmap(loss, (None, 0))(scale, rows).sum()

        ways = jax.jacfwd, jax.grad, jax.hessian, lambda f: jax.jacrev(jax.jacfwd(f))
        return jax.jit(lambda scale: [way(batched)(scale) for way in ways])(jnp.array([2.0, 3.0]))

    for found, plain in zip(measure(matmul), measure(jnp.matmul), strict=True):
        np.testing.assert_allclose(found, plain, rtol=1e-4, atol=1e-5)


def test_partitions_are_whole_and_mix_like_a_shuffle():
    dealt = np.asarray(partitions(KEY, 120, 4, times=4000))
    assert (np.sort(dealt.reshape(4000, -1)) == np.arange(120)).all()
    group = np.argsort(dealt.reshape(4000, -1)) // 30
    together = (group[:, :, None] == group[:, None]).mean(axis=0)[~np.eye(120, dtype=bool)]
    np.testing.assert_allclose(together, 29 / 119, atol=0.04)
    np.testing.assert_allclose((group == 0).mean(axis=0), 1 / 4, atol=0.04)


def test_a_target_far_below_a_fixed_range_still_pulls_the_critic_down():
    scale = ValueRange(0.0, 500.0, fixed=True)
    gradient = jax.grad(scale.loss)(jnp.zeros(250), jnp.array(-97.0))
    assert gradient[0] < -0.5 and gradient[-1] > 0


@pytest.mark.parametrize("temperature", [2.0, 1e-2, 1e-5])
def test_beta_is_accurate_at_any_concentration(temperature):
    @jax.jit
    def measure(outputs, temperature):
        beta = distributions.Beta(outputs, temperature)
        actions = beta.sample(KEY)
        return beta.shape_parameters(), actions, beta.log_prob(actions), beta.entropy()

    outputs = np.random.default_rng(0).normal(size=(2000, 1, 2)).astype(np.float32)
    shape, actions, log_prob, entropy = jax.tree.map(np.float64, measure(outputs, temperature))
    exact = stats.beta(*shape, loc=-1, scale=2)
    np.testing.assert_allclose(log_prob, exact.logpdf(actions)[:, 0], atol=1e-2)
    np.testing.assert_allclose(entropy, exact.entropy()[:, 0], atol=1e-4)
    assert stats.kstest(exact.cdf(actions).ravel(), "uniform").pvalue > 1e-3


def test_samples_follow_their_distributions():
    logits = jnp.log(jnp.tile(jnp.array([1.0, 2.0, 3.0]), (20_000, 1)))
    counts = np.bincount(distributions.Categorical(logits, 0.5).sample(KEY))
    np.testing.assert_allclose(counts / 20_000, np.array([1, 4, 9]) / 14, atol=0.01)
    drawn = distributions.Gaussian(jnp.tile(jnp.array([3.0, 0.0]), (20_000, 1, 1)), 4.0).sample(KEY)
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [3, 2], atol=0.05)


@pytest.mark.parametrize("population", [2, 3, 8])
@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_a_failed_gene_is_replaced_and_the_fittest_kept(population, failure):
    genes = np.float32(np.random.default_rng(0).normal(size=(population, 4)))
    fitness = np.float32([failure, *(100 - 0.1 * np.arange(population - 1))])
    bred, fired = jax.jit(genetics.genetic_step)(KEY, genes, fitness, Evolution(mutation=0))
    assert fired and np.isfinite(bred).all()
    np.testing.assert_array_equal(bred[1], genes[1])
    parents = genes[1 : 1 + genetics.sizes(Evolution(), population).survivors]
    assert (parents.min(axis=0) <= bred[0]).all() and (bred[0] <= parents.max(axis=0)).all()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.75, 0]), ("cosine", [1, 0.85355, 0])],
)
def test_schedules(schedule, rates):
    plan = EPO.create(tiny(generations=8, schedule=schedule, learning_rate=1), 1, 2**32)
    states = [plan.schedule.start_generation(1.0, n / plan.generations) for n in (0, 2, 11)]
    np.testing.assert_allclose([x.learning_rate_scale for x in states], rates, atol=1e-5)


@pytest.mark.parametrize("rows", [3, 300])
def test_adamw_on_one_vector_is_adamw(rows):
    rng = np.random.default_rng(0)
    weights, gradients = (
        {"a": np.float32(rng.normal(size=7)), "b": np.float32(rng.normal(size=(rows, 300)))}
        for _ in range(2)
    )
    ours, plain = make_optimizer(None, 0.1, 0.2), optax.adamw(0.1, weight_decay=0.2)
    changes = [x.update(gradients, x.init(weights), weights)[0] for x in (ours, plain)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *changes)
