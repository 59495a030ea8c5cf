"""Each adapter gives what its library's own loop gives, for the same keys and actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from epo_jax import Config, ConfigError
from epo_jax.envs.task import one_step
from epo_jax.wrappers import Randomize

KEY = jax.random.key(0)
RAW_KEY = jax.random.key_data(KEY)


def assert_alike(task, start, step, actions, key=KEY):
    """`start` is the library's (state, observation). `step` adds the reward and both endings."""
    ours, features = jax.jit(task.reset)(KEY)
    theirs, observation = start
    our_step, flatten = jax.jit(task.step), jax.jit(task.observations.features)
    np.testing.assert_allclose(features, flatten(observation), atol=1e-5)
    for action in actions:
        ours, outcome = our_step(key, ours, action)
        theirs, observation, *expected = step(theirs, action)
        np.testing.assert_allclose(outcome.observation, flatten(observation), rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(outcome[1:4], np.float32(expected), rtol=1e-4)
        if outcome.terminated or outcome.truncated:
            return outcome
    raise AssertionError("The episode did not end.")


def test_jumanji():
    import jumanji.wrappers

    env = jumanji.make("Snake-v1")
    task = Config(env=jumanji.wrappers.AutoResetWrapper(env)).make_env()
    their_step = jax.jit(env.step)

    def step(state, action):
        state, x = their_step(state, action)
        return state, x.observation, x.reward, x.discount == 0, x.last() & (x.discount > 0)

    state, first = jax.jit(env.reset)(RAW_KEY)
    assert assert_alike(task, (state, first.observation), step, np.int32([1, 2] * 12)).terminated
    assert task.observations.mask.size == 4 and task.observations.pictures.image == (12, 12, 5)


def test_jumanji_s_wrapper_makes_several_agents_one():
    import jumanji.wrappers

    env = jumanji.wrappers.MultiToSingleWrapper(jumanji.make("LevelBasedForaging-v0"))
    task = Config(env=env).make_env()
    assert (
        task.actions.choices == (6, 6) and jax.eval_shape(one_step, task)[1][1].reward.shape == ()
    )


def test_pgx():
    import pgx

    env, task = pgx.make("2048"), Config(env="pgx:2048").make_env()
    their_step = jax.jit(env.step)

    def shown(state):
        return {"observation": state.observation, "action_mask": state.legal_action_mask}

    def step(state, action):
        state = their_step(state, action, KEY)
        return state, shown(state), state.rewards[0], state.terminated, state.truncated

    state = jax.jit(env.init)(KEY)
    assert assert_alike(task, (state, shown(state)), step, np.int32([0, 1] * 99)).terminated


@pytest.mark.slow
def test_craftax_tells_its_time_limit_from_death():
    from craftax.craftax_env import make_craftax_env_from_name

    name = "Craftax-Classic-Symbolic-v1"
    env = make_craftax_env_from_name(name, auto_reset=False)
    for limit, dies in ((20, False), (2000, True)):
        params = env.default_params.replace(max_timesteps=limit)
        task = Config(env=f"craftax:{name}", env_params={"max_timesteps": limit}).make_env()

        def step(state, action, params=params, dies=dies):
            observation, state, reward, done, _ = env.step(KEY, state, action, params)
            return state, observation, reward, done & dies, done & (not dies)

        actions = np.arange(2000, dtype=np.int32) % 6
        last = assert_alike(task, env.reset(KEY, params)[::-1], step, actions)
        assert last.terminated == dies and "Achievements/collect_wood" in last.info


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.parametrize(("length", "falls"), [(4, False), (100, True)])
def test_brax(length, falls):
    from brax import envs

    kwargs = {"backend": "mjx", "episode_length": length, "action_repeat": 2}
    env = envs.create("inverted_pendulum", auto_reset=False, **kwargs)
    named = Config(env="brax:inverted_pendulum", env_kwargs=kwargs)
    task = (named if falls else Config(env=env)).make_env()
    their_step = jax.jit(env.step)

    def step(state, action):
        state = their_step(state, action)
        cut = state.info["truncation"]
        return state, state.obs, state.reward, state.done - cut, cut

    state, actions = jax.jit(env.reset)(RAW_KEY), np.full((50, 1), 0.05, np.float32)
    assert assert_alike(task, (state, state.obs), step, actions).terminated == falls


@pytest.mark.parametrize("impl", ["jax", pytest.param("warp", marks=pytest.mark.slow)])
def test_playground(impl):
    from mujoco_playground import registry, wrapper

    env = registry.load("CartpoleBalance", config_overrides={"impl": impl})
    env = wrapper.brax_training.EpisodeWrapper(env, 5, 3)
    task, their_step = Config(env=wrapper.BraxAutoResetWrapper(env)).make_env(), jax.jit(env.step)

    def step(state, action):
        state = their_step(state, action)
        cut = state.info["truncation"]
        return state, state.obs, state.reward, state.done - cut, cut

    state = jax.jit(env.reset)(RAW_KEY)
    last = assert_alike(task, (state, state.obs), step, np.full((2, 1), 0.5, np.float32))
    assert last.truncated and last.reward > 2 and "reward/upright" in last.info


def test_playground_s_randomisers_give_each_episode_a_model():
    def heavier(model, keys):
        masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, (), float, 2, 3))
        axes = jax.tree.map(lambda x: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": masses(keys)}), axes

    env = Randomize("playground:CartpoleBalance", heavier)
    first, second = (env.env.randomized(heavier, jax.random.key(n)) for n in (0, 1))
    usual, changed = env.env.env.model, env.env.with_params(first).env.model
    assert first.keys() == {"body_mass"} and first["body_mass"][-1] != second["body_mass"][-1]
    assert 2 < changed.body_mass[-1] / usual.body_mass[-1] < 3


class Older:
    """gymnax's CartPole behind a `step` of five values, with rewards of 2."""

    def __init__(self):
        import gymnax

        self.env, self.default_params = gymnax.make("CartPole-v1")
        self.reset, self.action_space = self.env.reset, self.env.action_space
        self.observation_space = self.env.observation_space

    def step(self, key, state, action, params):
        observation, state, reward, terminated, truncated, _ = self.env.step(
            key, state, action, params
        )
        return observation, state, 2 * reward, terminated | truncated, {}


@pytest.mark.parametrize(("limit", "falls"), [(4, False), (99, True)])
def test_a_step_of_five_values(limit, falls):
    env = Older()
    params = env.default_params.replace(max_steps_in_episode=limit)

    def step(carry, action):
        state, before = carry
        observation, state, reward, done, _ = env.step(KEY, state, action, params)
        last = jnp.where(done, before, observation)  # it has already reset
        return (state, observation), last, reward, done & falls, done & (not falls)

    observation, state = env.reset(KEY, params)
    task = Config(env=env, env_params=params).make_env()
    last = assert_alike(task, ((state, observation), observation), step, np.ones(99, np.int32))
    assert last.terminated == falls


@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("pgx:chess", "games for one"),
        ("jumanji:Snake", "Did you mean 'Snake-v1'"),
        ("jumanji:Connector-v3", "MultiToSingleWrapper"),
        ("brax:hoper", "Did you mean 'hopper'"),
        ("jumangi:Snake-v1", "Did you mean 'jumanji'"),
        ("tests.probes:Prob", "Did you mean 'Probe'"),
        (object(), r"reset\(key\)"),
    ],
)
def test_mistakes_are_named(env, message):
    with pytest.raises(ConfigError, match=message):
        Config(env=env).make_env()
