"""A run trains on the environment and the functions that the user gave, as they are now."""

import contextlib
import dataclasses
import json
import threading

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces
from gymnax.environments import environment
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper

import epo_jax
from epo_jax import Config, ConfigError, Network
from tests.helpers import tiny, train
from tests.probes import Aim, Probe

KEY = jax.random.key(0)


class Shifted(GymnaxWrapper):
    def __init__(self, env, mends_info):
        super().__init__(env)
        self.mends_info = mends_info

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation + 100, state

    def step(self, key, state, action, params=None):
        observation, *rest, info = self._env.step(key, state, action, params)
        info["final_observation"] += 100 * self.mends_info
        return observation + 100, *rest, info


@pytest.mark.parametrize("mends_info", [False, True])
def test_the_agent_sees_what_a_wrappers_step_returns(mends_info):
    params = {"first_reward": -4, "later_reward": 1}
    env = Shifted(Probe(), mends_info)
    policy = train(tiny(env, 300, gamma=0.8, learning_rate=0.01, env_params=params)).policy
    assert policy.observation_moments.mean[0] == pytest.approx(100 + 2 / 3, abs=0.01)
    # The bootstrap at the time limit reads neither the raw observation nor the next start.
    np.testing.assert_allclose(policy.value([[100.0], [101.0]]), [0, 5], atol=0.15)


def test_a_wrapper_may_change_the_observations_shape():
    env = FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])
    init, step = epo_jax.build(tiny(env), devices=jax.devices()[:1])
    assert (
        jax.eval_shape(step, jax.eval_shape(init, KEY))[0].per_device.rollout.observation.shape[-1]
        == 50
    )


class Scaled(Probe):
    scale = 1

    def step_env(self, *arguments):
        observation, state, reward, *rest = super().step_env(*arguments)
        return observation, state, self.scale * reward, *rest


def test_edits_to_an_instance_or_a_function_hold():
    inner, factor = Scaled(), [1.0]
    config = tiny(Shifted(inner, True), 1, fitness=lambda returns: factor[0] * returns.mean(axis=1))
    first = train(config)
    assert (first.metrics["episode_return"][0], epo_jax.evaluate(first.policy, KEY)[0]) == (3, 3)
    inner.scale = 10
    assert epo_jax.evaluate(first.policy, KEY)[0] == 30
    assert train(config).metrics["fitness"][0, 0] == 30
    factor[0] = -2.0
    assert train(config).metrics["fitness"][0, 0] == -60


def test_an_instances_attribute_can_be_swept():
    def run(scale):
        env = Scaled()
        env.scale = scale
        return epo_jax.evaluate(train(tiny(env, 1)).policy, KEY, 1)[0]

    assert jax.vmap(run)(jnp.array([1.0, 2.0])).tolist() == [3, 6]


def refusal(config, folder):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match="holds another run") as caught:
        train(config, run_dir=folder)
    assert before == {path: path.read_bytes() for path in before}
    return str(caught.value)


def test_resuming_compares_what_code_computes_and_not_its_name(tmp_path):
    def config(kind=Scaled, rate=0.01, fitness=lambda returns: returns.mean(axis=1)):
        return tiny(kind(), 2, fitness=fitness, optimizer=optax.adam(rate))

    class Rarely(Scaled):  # differs only on a step that no short trial reaches
        def step_env(self, key, state, action, params):
            *before, reward, done, info = super().step_env(key, state, action, params)
            return *before, jnp.where(state.time == 999, 5, reward), done, info

    class Longer(Scaled):
        default_params = Scaled().default_params.replace(max_steps_in_episode=4)

    def mean_return(returns):
        return jnp.mean(returns, axis=1)

    train(config(), run_dir=tmp_path, callback=lambda row: True)
    assert "env computed something else" in refusal(config(Rarely), tmp_path)
    assert "optimizer computed" in refusal(config(rate=0.02), tmp_path)
    assert "fitness computed" in refusal(config(fitness=lambda x: x.max(axis=1)), tmp_path)
    assert "max_steps_in_episode is 3 there, not 4" in refusal(config(Longer), tmp_path)

    # After an upgrade programs differ anyway, and outputs decide. So they must stay what they are.
    record = json.loads((tmp_path / "config.json").read_text())
    sums = {name: sum(part["outputs"]) for name, part in record["code"].items()}
    assert sums == pytest.approx({"env": 116.328, "fitness": 9.9293, "optimizer": 6.3466}, rel=1e-4)
    for part in record["code"].values():
        part |= {"tools": "older", "program": "other"}
    (tmp_path / "config.json").write_text(json.dumps(record))
    assert "env computed" in refusal(config(type("Scaled", (Scaled,), {"scale": 2})), tmp_path)
    assert "optimizer computed" in refusal(config(rate=0.02), tmp_path)
    for _ in range(2):
        renamed = config(type("Renamed", (Scaled,), {}), fitness=mean_return)
        assert train(renamed, run_dir=tmp_path).state.generation == 2


def test_a_state_from_other_settings_is_refused_or_follows_the_config():
    def built(**changes):
        return epo_jax.build(tiny(**changes), devices=jax.devices()[:1])

    state = built().init(KEY)
    short = built(env_params={"max_steps_in_episode": 2})
    with pytest.raises(ConfigError, match="max_steps_in_episode is 500 there, not 2"):
        short.step(state)
    with pytest.raises(ConfigError, match=r"temperature is 1\.0 there"):
        built(temperature=2).step(state)
    with pytest.raises(ConfigError, match="env is another"):
        built(env="Acrobot-v1").step(state)
    assert built(learning_rate=0.1).step(state)[0].generation == 1
    assert jax.jit(short.step)(state)[1]["episode_return"] == 2


def test_gymnaxs_default_limit_of_one_step_is_refused_where_it_cuts():
    class Forgetful(Probe):
        default_params = environment.EnvParams()

        def step_env(self, key, state, action, params):
            state = state.replace(time=state.time + 1)
            return self.show(state), state, 1.0, state.time >= 9, {}

    class Bandit(Aim):
        default_params = environment.EnvParams()

    with pytest.raises(ConfigError, match="leaves max_steps_in_episode at"):
        train(tiny(Forgetful()))
    meant = tiny(Forgetful(), env_params={"max_steps_in_episode": 1})
    for config in (meant, tiny(Bandit())):
        assert jax.eval_shape(epo_jax.build(config).init, KEY).generation.shape == ()


def test_a_step_that_carries_state_into_the_next_episode_is_refused_where_that_shows():
    class Veteran(GymnaxWrapper):
        """Pays more with every episode that it has seen."""

        def reset(self, key, params=None):
            observation, state = self._env.reset(key, params)
            return observation, (state, 0)

        def step(self, key, state, action, params=None):
            observation, inner, reward, *ends, info = self._env.step(key, state[0], action, params)
            return observation, (inner, state[1] + ends[1]), reward + state[1], *ends, info

    with pytest.raises(ConfigError, match="from one episode into the next"):
        epo_jax.build(tiny(Veteran(Probe())))
    logged = epo_jax.build(tiny(LogWrapper(gymnax.make("CartPole-v1")[0])))
    assert jax.eval_shape(logged.init, KEY).generation.shape == ()


def test_a_recurrent_policy_needs_the_reward_with_its_memory():
    init, _ = epo_jax.build(tiny(actor=Network(width=4, memory="gru")), devices=jax.devices()[:1])
    policy = init(KEY).policy
    _, memory = policy.act(np.zeros(4))
    for call in (policy.act, policy.value):
        with pytest.raises(ValueError, match="pass reward="):
            call(np.zeros(4), memory)


class Till(gymnasium.Env):
    """Pays `wage`, in an array of one, for two steps. It keeps track of its open copies."""

    observation_space = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3])])
    action_space = spaces.Box(-0.1, 0.1, (2,), np.float64)
    started: set[int] = set()  # noqa: RUF012

    def __init__(self, wage=1.0):
        self.wage = wage

    def reset(self, seed=None, options=None):
        self.started.add(id(self))
        self.time = 1
        return (self.time, np.array([0, 2])), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return (self.time, np.array([0, 2])), np.ravel(self.wage), self.time == 3, False, {}

    def close(self):
        self.started.discard(id(self))


TILL = Till()


def till(env=TILL, **changes):
    return tiny(env, 2, temperature=100, **changes)  # so that actions lie on their bounds


@contextlib.contextmanager
def paying(wage):
    TILL.wage = wage
    try:
        yield
    finally:
        TILL.wage = 1.0


def test_gymnasium_edits_hold_and_every_copy_is_closed():
    first = train(till())
    assert epo_jax.evaluate(first.policy, KEY, 3).tolist() == [2] * 3 and not Till.started
    with paying(5.0):
        assert epo_jax.evaluate(first.policy, KEY, 3).tolist() == [10] * 3
        assert train(till()).metrics["episode_return"].tolist() == [10, 10]
    with pytest.raises(ZeroDivisionError):
        train(till(), callback=lambda row: epo_jax.evaluate(first.policy, KEY, 3) is 1 / 0)
    assert not Till.started
    jax.block_until_ready(jax.jit(lambda: train(till()).metrics)())
    jax.effects_barrier()
    assert not Till.started


def test_an_error_in_a_gymnasium_step_comes_through_as_it_is():
    with paying([1.0, 2.0]), pytest.raises(ConfigError, match="One number would work"):
        train(till())
    assert not Till.started


def test_discrete_observations_of_any_kind_are_one_hot_and_actions_fit_the_space():
    policy = train(till()).policy
    np.testing.assert_allclose(policy.observation_moments.mean, [0.5, 0.5, 0, 1, 0, 0, 0, 1])
    with contextlib.closing(Till()) as env:
        env.step(policy.act(env.reset()[0], key=KEY)[0])
    assert Config(env=TILL, one_hot_all=False).make_env().observations.size == 3


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_act_gives_what_a_gymnasium_step_takes(name):
    init, _ = epo_jax.build(tiny(f"gymnasium:{name}"), devices=jax.devices()[:1])
    env = gymnasium.make(name)
    action, _ = init(KEY).policy.act(env.reset(seed=0)[0])
    assert type(action) is np.int64 and env.step(action)[0] in env.observation_space


def test_a_factory_trains_and_a_folder_tells_gymnasium_environments_apart(tmp_path):
    def lake(slippery):
        return tiny(gymnasium.make("FrozenLake-v1", is_slippery=slippery))

    config = till(Till, env_kwargs={"wage": 4.0})
    assert train(config, run_dir=tmp_path / "till").metrics["episode_return"][0] == 8
    assert epo_jax.evaluate(epo_jax.load(tmp_path / "till", env=Till).policy, KEY, 1) == 8
    edited = dataclasses.replace(config, env=lambda wage: Till(wage + 1))
    assert "env's wage is 4.0 there, not 5.0" in refusal(edited, tmp_path / "till")
    train(lake(False), run_dir=tmp_path / "lake")
    assert "is_slippery is False there" in refusal(lake(True), tmp_path / "lake")


@pytest.mark.slow  # Box2D must be built
def test_an_instance_that_cannot_be_copied_truly_is_refused():
    def lander(**edits):
        env = gymnasium.make("LunarLander-v3")
        vars(env.unwrapped).update(edits)
        return env

    locked = Till(threading.Lock())
    normalized = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    for env in (lander(gravity=-1.6), lander(wind_power=3.0), normalized, locked):
        with pytest.raises(ConfigError, match="A factory would work"):
            epo_jax.build(Config(env=env))
    with pytest.raises(ConfigError, match="the same environment each time"):
        epo_jax.build(Config(env=lambda: TILL))
    normalized.update_running_mean = False
    for env in (lander(), normalized, lambda: lander(gravity=-1.6)):
        assert epo_jax.build(Config(env=env)).step is not None
