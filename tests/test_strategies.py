import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import epo_jax
from epo_jax import ConfigError, ESConfig, Network
from epo_jax.algorithms import ES
from epo_jax.algorithms.es.scoring import play_members
from epo_jax.ops.strategies import novelty, pair_weights
from examples import maze
from tests.helpers import assert_finite, assert_same_bits, some_devices, train
from tests.probes import Aim, Probe

KEY = jax.random.key(0)
SMALL = ESConfig(env="CartPole-v1", actor=Network(width=8, depth=1), population=22, generations=4)


def test_it_learns_resumes_and_shares_the_tools(tmp_path):
    config = dataclasses.replace(SMALL, generations=40)
    whole = train(config)
    assert epo_jax.evaluate(whole.policy, KEY).mean() > 475
    assert (np.diff(whole.metrics["best_return"]) >= 0).all()

    stopped = train(config, run_dir=tmp_path, callback=lambda row: row["steps"] > 3000)
    assert stopped.state.generation < 40
    assert_same_bits(train(config, run_dir=tmp_path), whole)
    assert_same_bits(epo_jax.load(tmp_path).policy.params, whole.policy.params)
    epo_jax.plot(tmp_path, tmp_path / "plot.png")
    epo_jax.export(whole.policy, tmp_path / "policy")
    with pytest.raises(ValueError, match="no critic"):
        whole.policy.value(np.zeros(4))


@pytest.mark.optimized
@pytest.mark.slow
def test_devices_and_slices_change_nothing_and_no_weights_travel():
    config = dataclasses.replace(SMALL, variant="nsra", archive_size=5, optimizer=optax.sgd)
    one, spread = train(config), train(dataclasses.replace(config, slice_size=4), devices=4)
    np.testing.assert_array_equal(one.metrics["steps"], spread.metrics["steps"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), one.state, spread.state)

    init, step = epo_jax.build(config, devices=some_devices(2))
    text = jax.jit(step).lower(jax.eval_shape(init, KEY)).as_text()
    gathers = [line for line in text.splitlines() if "all_gather" in line]
    assert gathers and all(line.rstrip().endswith("tensor<12x2xf32>") for line in gathers)


def test_taking_turns_changes_no_outcome():
    config = dataclasses.replace(
        SMALL,
        actor=Network(width=8, depth=1, memory="gru"),
        env_params={"theta_threshold_radians": 99.0, "x_threshold": 9.0},  # episodes outlast turns
        variant="ns",
        behavior=lambda episode: episode.observations[60],
    )
    plan = ES.create(config, 1, 2**30)
    policy = epo_jax.build(config, devices=jax.devices()[:1]).init(KEY).policy
    members = jax.tree.map(lambda x: jax.random.normal(KEY, (11, *x.shape)), policy.params)
    together, in_turns = (
        jax.jit(play_members)(
            plan.replace(lanes=lanes), policy.agent, members, jax.random.split(KEY)
        )
        for lanes in (None, 4)
    )
    assert together.steps.min() < 200 and together.steps.max() == 1000
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), together, in_turns)


@pytest.mark.optimized
@pytest.mark.slow
def test_novelty_leaves_the_trap_that_reward_stays_in():
    trapped, free = (train(dataclasses.replace(maze.CONFIG, variant=v)) for v in ("es", "nsr"))
    assert trapped.metrics["best_return"][-1] == pytest.approx(-0.6, abs=0.02)
    assert free.metrics["best_return"][-1] > -0.2


def test_flat_rewards_give_no_gradient_and_only_live_steps_count():
    def behavior(episode):
        return jnp.stack([episode.rewards.sum(), episode.length, episode.observations.sum()])

    params = {"terminate_at": 3, "max_steps_in_episode": 9, "first_reward": 5}
    config = dataclasses.replace(
        SMALL, env=Probe(), env_params=params, variant="nsr", behavior=behavior, episodes=2
    )
    init, step = epo_jax.build(config, devices=jax.devices()[:1])
    before = init(KEY)
    after, metrics = step(before)
    assert_same_bits(after.shared.members.params, before.shared.members.params)
    assert metrics["new_steps"] == 3 * (2 * 22 + 8)
    np.testing.assert_array_equal(after.shared.archive[:5], [[7, 3, 2]] * 4 + [[0, 0, 0]])
    after, _ = step(after)  # the first generation only finds how far observations reach
    np.testing.assert_allclose(
        [after.shared.moments.mean[0], after.shared.moments.variance[0]], [2 / 3, 2 / 9], rtol=1e-5
    )


def test_a_nan_return_ranks_last():
    np.testing.assert_allclose(pair_weights(jnp.array([[jnp.nan, -1e30]]), None, 1.0), [-0.5])

    class Cliff(Aim):
        def step_env(self, key, state, action, params):
            *outcome, reward, done, info = super().step_env(key, state, action, params)
            return *outcome, jnp.where(action[0] > 9, jnp.nan, reward), done, info

    result = train(dataclasses.replace(SMALL, env=Cliff(), generations=60))
    assert_finite(result.policy.params)
    assert 8 < result.policy.act(np.zeros(1))[0][0] <= 9


def test_one_neighbour_and_an_archive_of_zeros_work():
    assert novelty(jnp.ones((1, 4)), jnp.zeros((3, 4)), 3, 1).tolist() == [2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"population": 7}, "population=8 would work"),
        ({"sigma": 0}, "above 0"),
        ({"sigma": -0.1}, "above 0"),
        ({"behavior": lambda episode: episode.length}, r"vector, but returns the shape \(\)"),
        ({"behavior": lambda episode: episode.observations}, r"shape \(500, 4\)"),
        ({"behavior": "final"}, "must be a function"),
        ({"archive_size": 2}, "archive_size=3 would work"),
        ({"population": 2**30, "slice_size": 2**30}, "GiB"),
        ({"population": 2e9}, "population needs about"),
        ({"test_episodes": 1e9}, "test_episodes needs about"),
        ({"episodes": 1e9}, "episodes needs about"),
        ({"variant": "ns", "archive_size": 2e9}, "archive_size needs about"),
        ({"actor": Network(width=1e9)}, "Smaller networks"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        train(dataclasses.replace(SMALL, **changes))
