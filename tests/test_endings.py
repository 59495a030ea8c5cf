"""Episodes that never end, and which policy a run ends with."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import epo_jax
from epo_jax import ESConfig
from tests.helpers import SMALL, assert_same_bits, tiny, train
from tests.probes import Probe

KEY = jax.random.key(0)


@struct.dataclass
class Rules:
    stuck: float = 0.0  # the share of episodes that never end
    noise: float = 0.0  # in each episode's reward, from its start
    wage: float = 1.0
    max_steps_in_episode: int = 2**31 - 1


class Shift(Probe):
    """Episodes of four steps, each of which pays the wage for action 1."""

    @property
    def default_params(self):
        return Rules()

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = params.wage * action + params.noise * state.start
        return (
            self.show(state),
            state,
            reward,
            (state.time >= 4) & (state.start >= params.stuck),
            {},
        )


SHIFT = Shift()


@pytest.mark.parametrize("stuck", [0.002, 1.0])
def test_fitness_stays_current_beside_endless_episodes(stuck):
    config = tiny(SHIFT, 400, env_params={"stuck": stuck}, same_starts=False, evolution=None)
    result = train(config)
    assert result.state.per_device.rollout.time.max() > 4096
    assert (
        result.state.shared.scores.rounds > 30 and np.isfinite(result.metrics["fitness"][-1]).all()
    )


def test_fitness_is_recent_when_nothing_is_selected():
    config = tiny(SHIFT, 40, same_starts=False, evolution=None, learning_rate=0.02)
    metrics = train(config).metrics
    assert metrics["episode_return"][0] < 2.5 and metrics["fitness"][-1].min() > 3.9


def test_the_gene_that_acts_is_the_best_of_late():
    def strong(key, shape):
        return 99 * jax.random.normal(key, shape[1:]) * jnp.array([[1], [-1], [1], [-1]])

    config = tiny(SHIFT, evolution=None, gene_initializer=strong, learning_rate=0, temperature=0)
    init, step = epo_jax.build(config, devices=jax.devices()[:1])
    state = init(KEY)
    for generation in range(36):
        if generation == 30:  # the worst gene so far becomes the best
            head = state.policy.params["actor"]["head"]
            head["kernel"] = -head["kernel"]
        state, _ = step(state)
    returns = [epo_jax.evaluate(state.policy, KEY, 1, gene)[0] for gene in (None, 0, 1, 2, 3)]
    assert returns[0] == max(returns) > min(returns)


def test_the_best_policy_is_not_the_luckiest_but_outlives_a_collapse():
    config = tiny(SHIFT, 200, env_params={"noise": 30.0}, same_starts=False, evolution=None)
    result = train(config)
    assert np.argmax(result.metrics["episode_return"]) < 199
    assert_same_bits(result.best_policy, result.policy)

    init, step = epo_jax.build(
        dataclasses.replace(config, env_params=None), devices=jax.devices()[:1]
    )
    state = init(KEY)
    for generation in range(104):
        if generation == 100:
            head = state.policy.params["actor"]["head"]
            head["bias"] = head["bias"] + jnp.array([99.0, 0])
        state, _ = step(state)
    returns = [epo_jax.evaluate(p, KEY).mean() for p in (state.policy, state.best_policy)]
    assert returns == [0, 4]


def test_evaluate_stops_at_a_cap_and_says_so():
    config = tiny(SHIFT, env_params={"stuck": 1.0, "noise": 1.0, "wage": 0.0})
    policy = train(dataclasses.replace(config, same_starts=False, evolution=None)).policy
    with pytest.warns(UserWarning, match="2 of 2 episodes were cut short after 100000 steps"):
        usual = epo_jax.evaluate(policy, KEY, 2)
    with pytest.warns(UserWarning, match="after 10 steps. max_episode_steps"):
        short = epo_jax.evaluate(policy, KEY, 2, max_episode_steps=10)
    np.testing.assert_allclose(usual, short * 10_000, rtol=1e-2)
    with pytest.raises(ValueError, match="GiB"):
        epo_jax.evaluate(policy, KEY, 2 * 10**9)


@pytest.mark.parametrize(("env", "population"), [(SHIFT, 40), ("gymnasium:CliffWalking-v1", 2)])
def test_evolution_strategies_stop_at_a_cap_and_say_so(env, population):
    config = ESConfig(
        env=env, env_params={"stuck": 1.0} if env is SHIFT else None, actor=SMALL, generations=1,
        population=population, test_episodes=1, max_episode_steps=70 if env is SHIFT else None,
    )  # fmt: skip
    with pytest.warns(UserWarning, match="cut short at the cap"):
        metrics = train(config).metrics
    assert metrics["capped_episodes"] == population + 1
    assert metrics["steps"] == (population + 1) * (config.max_episode_steps or 5000)
