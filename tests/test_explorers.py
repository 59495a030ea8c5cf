"""Genes with traits: when they wake, how they breed, and what the master takes from them."""

import dataclasses
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import epo_jax
from epo_jax import Config, Master, Network, TimeStep, Traits
from epo_jax.algorithms import EPO
from epo_jax.algorithms.epo.losses import loss
from epo_jax.ops.statistics import RunningMoments
from epo_jax.population.plateau import Returns
from epo_jax.population.protocol import Moment
from epo_jax.store.tables import columns
from epo_jax.viz.evolution import births
from tests.helpers import assert_same_bits, random_batch, tiny, train

KEY = jax.random.key(0)


class Trap:
    """Moving costs a little, and a prize lies further off than chance would go."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    time_limit = 16

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, key, place, action):
        place = place + action[0]
        reward = 10.0 * (place > 11) - 0.1 * action[0] ** 2
        return place, TimeStep(place[None], reward, terminated=place > 11)


NETWORK = Network(width=32)
CONFIG = Config(
    env=Trap(), total_steps=150 * 1024, rollout_length=16, minibatches=2, value_bins=16,
    actor=NETWORK, critic=NETWORK, schedule="constant", traits=Traits(),
    master=Master(trace=0.95, entropy_weight=0),
)  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("explorers")


@pytest.fixture(scope="module")
def run(folder):
    return train(CONFIG, run_dir=folder)


def test_explorers_lead_the_master_out_of_a_trap(run):
    asleep = train(dataclasses.replace(CONFIG, traits=Traits(until=0)))
    assert not asleep.metrics["evolved"].any() and not asleep.metrics["gene_spread"].any()
    assert epo_jax.evaluate(asleep.policy, KEY).mean() < 0.1
    assert epo_jax.evaluate(run.policy, KEY).mean() > 8

    curiosity, parent = run.metrics["trait_curiosity"], run.metrics["parent"]
    woke = curiosity.any(axis=1).argmax()
    np.testing.assert_allclose(curiosity[woke], np.array([0, 0, 1, 2, 3, 4, 5, 6]) * 0.15, 1e-6)
    assert not curiosity[:, :2].any() and not curiosity[int(0.8 * len(curiosity)) :].any()
    sweep = (parent[:, 0] > 0).argmax()
    assert sweep > woke and len(set(parent[sweep])) == 1 and not curiosity[sweep].any()
    assert run.metrics["fitness"][sweep, 0] > 1 > run.metrics["episode_return"][sweep]


def test_a_run_resumes_while_its_genes_explore(run, tmp_path):
    keys = run.state.per_device.rollout.start_key.reshape(64, -1)
    assert len(np.unique(keys, axis=0)) == 64  # each environment has starts of its own
    stop = run.metrics["steps"][run.metrics["trait_curiosity"].any(axis=1).argmax() + 1]
    stopped = train(CONFIG, run_dir=tmp_path, callback=lambda row: row["steps"] >= stop)
    assert stopped.policy.genome.traits["curiosity"].any()
    assert_same_bits(train(CONFIG, run_dir=tmp_path).policy.params, run.policy.params)


def test_the_picture_shows_every_birth_and_trait(run, folder, tmp_path):
    steps, parent = run.metrics["steps"], run.metrics["parent"]
    row = (parent[:, 0] > 0).argmax()
    lines = births(columns(run.metrics)).tolist()
    assert len(lines) == (parent != np.arange(8)).sum()
    assert [[steps[row - 1], parent[row, 0]], [steps[row], 0]] in lines
    epo_jax.plot(folder, tmp_path / "run.svg")
    text = (tmp_path / "run.svg").read_text()
    assert all(title in text for title in ("descent", "curiosity by gene", "entropy by gene"))


@pytest.mark.slow
def test_devices_agree_without_a_master_and_without_evolution(run):
    config = dataclasses.replace(CONFIG, master=None, evolution=None, total_steps=4096)
    result = train(config, devices=2, init=run.policy)
    np.testing.assert_allclose(result.metrics["trait_entropy"], [np.arange(1, 9) / 80] * 4, 1e-6)
    assert result.policy.fittest == result.metrics["fitness"][-1].argmax()
    for leaf in jax.tree.leaves(result.state.replace(per_device=None)):
        assert len({shard.data.tobytes() for shard in leaf.addressable_shards}) == 1


def evolve(population, state, policy, progress):
    return jax.jit(population.evolve)(state, policy, Moment(1, progress, None, None), KEY)


def test_a_child_of_the_most_surprised_explorer_replaces_the_least(run):
    population = EPO.create(CONFIG, 1, 2**32).population
    strength = jnp.array([0, 0, 1, 2, 3, 4, 5, 6]) / 12
    genome = run.policy.genome.replace(
        genes=9 * jnp.eye(8, 4, -4), traits=Traits().graded(strength)
    )
    actor = run.policy.params["actor"] | {"log_deviation": -jnp.arange(8.0)[:, None]}
    policy = run.policy.replace(genome=genome, params=run.policy.params | {"actor": actor})
    surprise = jnp.array([-9.0, 9, 0, -1, 0, 1, 0, 0])
    state = run.state.shared.population.replace(surprise=surprise, returns=Returns.none(8))
    _, bred, lineage = evolve(population, state, policy, 0.5)

    assert lineage.parents[:, 0].tolist() == [0, 1, 2, 5, 4, 5, 6, 7]
    assert (-bred.params["actor"]["log_deviation"][:, 0]).tolist() == [0, 0, 2, 5, 4, 5, 6, 7]
    assert 0 < np.abs(bred.genes[3] - genome.genes[5]).max() < 1
    for name, values in genome.traits.items():
        assert np.flatnonzero(bred.genome.traits[name] != values).tolist() == [3]
        assert 0 < abs(np.log(bred.genome.traits[name][3] / values[5])) < 1


@pytest.mark.parametrize(("fitness", "kept"), [(3.0, False), (5.0, False), (5.1, True)])
def test_exploring_that_has_gained_nothing_is_undone(run, fitness, kept):
    population, woke_with = EPO.create(CONFIG, 1, 2**32).population, run.policy
    flat = RunningMoments(jnp.full(8, 5.0), jnp.zeros(8), jnp.full(8, 9.0))
    returns = Returns.none(8).replace(block=flat, mark=jnp.float32(5), lowest=jnp.float32(0))
    state = run.state.shared.population.replace(returns=returns)
    state, awake, _ = evolve(population, state, woke_with, 0.5)
    assert awake.genome.traits["curiosity"].any()

    spoilt = jax.tree.map(lambda x: x + 1, (awake.params, awake.observation_moments))
    agent = awake.agent.replace(observation_moments=spoilt[1])
    state = state.replace(returns=state.returns.replace(fitness=jnp.full(8, fitness)))
    _, rested, _ = evolve(population, state, awake.replace(params=spoilt[0], agent=agent), 0.9)
    params, moments = spoilt if kept else (woke_with.params, woke_with.observation_moments)
    assert_same_bits(rested.params["critic"], params["critic"])
    assert_same_bits(rested.observation_moments, moments)
    assert not rested.genome.traits["curiosity"].any()


def test_only_curious_genes_learn_from_novelty(run):
    plan = EPO.create(CONFIG, 1, 2**32)
    traits = Traits().graded(jnp.array([0.0, 0, 0, 0, 0, 0, 0, 1]))
    policy = run.policy.replace(genome=run.policy.genome.replace(traits=traits))
    batch = random_batch(policy, (6, 9))  # the last column is relabelled for the master
    batch = batch.replace(trajectory=batch.trajectory.replace(log_prob=jnp.zeros((6, 9))))

    def of(novelty):
        return loss(plan, policy, {}, batch.replace(novelty=novelty), KEY, 0)[0]

    slopes = jax.jit(jax.grad(of))(jnp.ones((6, 9)))
    assert np.flatnonzero(np.abs(slopes).sum(axis=0)).tolist() == [7]


def test_explorers_do_not_move_the_observation_statistics(run):
    traits = Traits().graded(jnp.array([0.0, 0, 1, 1, 1, 1, 1, 1]))
    population, seen = EPO.create(CONFIG, 1, 2**32).population, jnp.arange(8.0).reshape(1, 1, 8, 1)
    typical = population.typical(run.policy.genome.replace(traits=traits), seen)
    assert set(typical.ravel().tolist()) == {0, 1}


@functools.partial(jax.jit, static_argnums=2)
def judge(returns, means, plain, deviation, count, done):
    block = RunningMoments(jnp.array(means), jnp.full(2, deviation**2), jnp.full(2, count))
    return returns.replace(block=block).judged(jnp.array([True, plain]), done, Traits())


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.0), (1e-3, 0.0), (1e3, -1e5)])
def test_flat_and_beaten_are_relative_to_the_runs_progress(scale, shift):
    def block(returns, means, deviation, plain=True, count=5.0, done=0.2):
        means = [shift + scale * x for x in means]
        return judge(returns, means, plain, scale * deviation, count, done)

    returns, _ = block(Returns.none(2), [0, 0], 1, done=0.0)
    returns, _ = block(returns, [100, 100], 2, done=0.1)
    assert not block(returns, [100, 100], 2, done=0.14)[1].flat
    assert not block(returns, [102, 102], 2)[1].flat
    assert not block(returns, [100, 100], 4)[1].flat
    assert not block(returns, [100, 100], 2, count=3.0)[1].flat
    returns, verdict = block(returns, [100, 100], 2)
    assert verdict.flat
    for glitch in (1e9, -1e9):  # in one of the ten episodes
        glitched, _ = block(returns, [glitch / 10] * 2, abs(glitch) * 0.3)
        assert glitched.progress == returns.progress
    # Three standard errors are 3, and the margin is nearly 10.
    assert not block(returns, [100, 112], 2, plain=False)[1].beaten
    verdict = block(returns, [100, 114], 2, plain=False)[1]
    assert verdict.beaten and verdict.winner == 1


def test_a_child_is_not_scored_on_an_episode_that_began_before_it(run):
    steps = random_batch(run.policy, (1, 1, 3)).trajectory.replace(
        terminated=np.ones((1, 1, 3), bool),
        time=np.full((1, 1, 3), 7),
        episode_return=np.float32([[[1, 2, 3]]]),
    )
    returns = Returns.none(3).replace(age=jnp.array([9.0, 7, 6]))
    fitness = jax.jit(Returns.after)(returns, steps, jnp.array([True, False, False]), None).fitness
    np.testing.assert_array_equal(fitness, [1, 2, np.nan])


def test_in_a_pool_a_child_gets_its_parents_noise():
    config = tiny("Pendulum-v1", master=Master(), evolution=epo_jax.Evolution(crossover="average"))
    plan = EPO.create(config, 1, 2**32)

    @jax.jit
    def evolved():
        state = plan.init(jnp.zeros(2, jnp.uint32))
        actor = state.policy.params["actor"] | {"log_deviation": jnp.arange(4.0)[:, None]}
        policy = state.policy.replace(params=state.policy.params | {"actor": actor})
        scores = state.shared.scores.replace(fitness=jnp.arange(4.0), age=9)
        return plan.population.evolve(None, policy, Moment(9, 0.5, scores, True), KEY)[1]

    assert evolved().params["actor"]["log_deviation"].ravel().tolist() == [0, 2.5, 2, 3]
