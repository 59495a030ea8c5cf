"""Users' environments, networks and add-ons, with everything else that a run can do."""

import ast
import dataclasses
import inspect
import runpy

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import epo_jax
from epo_jax import AddOn, AddOnOutput, AddOnState, ConfigError, ESConfig, Network, TimeStep
from examples import corridor, novelty_bonus, residual_torso
from tests.helpers import assert_same_bits, tiny, train

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("example", "least"), [(corridor, 0.9), (residual_torso, 475), (novelty_bonus, 0.9)]
)
@pytest.mark.optimized
def test_an_example_is_short_uses_public_names_and_learns(example, least, capsys, monkeypatch):
    source = inspect.getsource(example)
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in nodes if ast.unparse(node.value) == "epo_jax"}
    assert len(source.splitlines()) < 40 and "from epo_jax" not in source
    assert used <= set(epo_jax.__all__)
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)
    runpy.run_path(example.__file__, run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > least


class Signpost:
    """Pays for naming the lit cell of a picture, plus an offset that is a discrete part."""

    action_space = gymnasium.spaces.Discrete(4)
    observation_space = gymnasium.spaces.Dict(
        picture=gymnasium.spaces.Box(0, 255, (2, 1, 1), np.uint8),
        offset=gymnasium.spaces.Discrete(3),
    )
    time_limit = 2

    def reset(self, key):
        cell, offset = jax.random.randint(key, (2,), 0, jnp.array([2, 3]))
        picture = (200 * (jnp.arange(2) == cell)).astype(jnp.uint8).reshape(2, 1, 1)
        return {"answer": cell + offset, "paid": 0}, {"picture": picture, "offset": offset}

    def step(self, key, state, action):
        reward = 0.5 * (action == state["answer"])
        following, observation = self.reset(key)
        return following | {"paid": state["paid"] + reward}, TimeStep(observation, reward, False)


class Reader(nn.Module):
    @nn.compact
    def __call__(self, observation):
        assert observation["picture"].dtype == np.uint8
        picture = nn.Conv(4, (1, 1))(observation["picture"] / 255).reshape(-1, 8)
        return jnp.concatenate([picture, nn.Embed(3, 4)(observation["offset"])], axis=-1)


class Tally(AddOn):
    """Learns the mean reward, counts each environment's steps, and gives each gene a name."""

    learning_rate: float = 0.05
    wage: float = 0.0

    def init(self, key, context):
        names = jnp.arange(context.shape[1])
        return AddOnState(jnp.zeros(()), {"names": names}, jnp.zeros(context.shape, jnp.bfloat16))

    def on_rollout(self, state, trajectory, key, context):
        state = state.replace(per_env=state.per_env + 1)
        return AddOnOutput(state, self.wage + 0 * trajectory.reward, aux=trajectory.reward)

    def loss(self, state, batch, outputs, key, context):
        mismatch = jnp.abs(batch.aux - batch.trajectory.reward).max()
        return jnp.square(state.params - batch.aux).mean() + 1e3 * mismatch

    def on_generation_end(self, state, lineage, context):
        return state.replace(shared=lineage.inherit(state.shared))


def own_parts(generations, activation=nn.relu, addon=Tally, **changes):
    network = Network(encoder=Reader(), torso=nn.Sequential([nn.Dense(32), activation]))
    return tiny(
        Signpost(), generations, actor=network, critic=network, addons={"tally": addon()},
        master=epo_jax.Master(), evolution=epo_jax.Evolution(spread=0, mutation=0.1),
        learning_rate=0.01, **changes,
    )  # fmt: skip


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(own_parts(30), devices=2, run_dir=folder)
    return folder, train(own_parts(100), devices=2, run_dir=folder)


def test_all_three_learn_with_a_master_on_two_devices_and_resume_exactly(finished):
    result = finished[1]
    assert epo_jax.evaluate(result.policy, KEY).mean() == 1
    assert_same_bits(*map(jax.tree.leaves, (result, train(own_parts(100), devices=2))))
    tally = result.state.shared.addons["tally"]
    assert tally.params == pytest.approx(0.47, abs=0.05) and result.metrics["tally_loss"].max() < 1
    assert (result.state.per_device.addons["tally"] == 100).all()
    assert tally.shared["names"][0] == 0 and len(set(tally.shared["names"].tolist())) < 4


def test_they_load_and_export(finished, tmp_path):
    (folder, result), config = finished, own_parts(1)
    with pytest.raises(ConfigError, match="Sequential as its actor's torso"):
        epo_jax.load(folder, env=Signpost())
    with pytest.raises(ConfigError, match="does not fit the networks"):
        epo_jax.load(folder, env=Signpost(), actor=Network(), critic=config.critic)
    policy = epo_jax.load(folder, env=Signpost(), actor=config.actor, critic=config.critic).policy
    assert_same_bits(policy.params, result.policy.params)

    epo_jax.export(policy, tmp_path / "policy")
    call = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes())).call
    states, observations = jax.vmap(Signpost().reset)(jax.random.split(KEY, 9))
    np.testing.assert_array_equal(call(observations), states["answer"])


def test_resuming_refuses_edits_to_them_but_not_new_names(finished):
    class Dearer(Tally):
        def loss(self, *arguments):
            return 2 * super().loss(*arguments)

    for name, changes in {
        "actor.torso": {"activation": nn.tanh},
        "addons.tally": {"addon": Dearer},
    }.items():
        with pytest.raises(ConfigError, match=f"{name} computed something else"):
            train(own_parts(101, **changes), devices=2, run_dir=finished[0])
    renamed = own_parts(100, addon=type("Renamed", (Tally,), {}))
    assert train(renamed, devices=2, run_dir=finished[0]).state.generation == 100


def test_an_add_ons_floats_can_be_swept_and_its_rewards_stay_out_of_returns():
    def run(wage):
        return train(own_parts(2, addon=lambda: Tally(wage=wage), gamma=0)).metrics

    metrics = jax.vmap(run)(jnp.array([0.0, 7.0]))
    np.testing.assert_allclose(metrics["value_high"][:, -1], [0.5, 7.5])
    assert metrics["episode_return"].max() <= 1


def test_evolution_strategies_take_them_too():
    network = own_parts(1).actor
    config = ESConfig(env=Signpost(), actor=network, generations=150, population=64, episodes=8)
    policy = train(dataclasses.replace(config, sigma=0.1)).policy
    assert epo_jax.evaluate(policy, KEY).mean() > 0.8  # ignoring either part gives 0.5 at most


def first_policy(**changes):
    return epo_jax.build(tiny(**changes), devices=jax.devices()[:1]).init(KEY).policy


def test_each_module_starts_from_its_own_initialisers_and_key():
    layers = [nn.Dense(8, kernel_init=nn.initializers.orthogonal(3)), nn.LayerNorm(), nn.Dense(8)]
    network = Network(torso=nn.Sequential(layers))
    params = first_policy(actor=network, critic=network).params
    actor, critic = (params[role]["torso"]["module"] for role in ("actor", "critic"))
    kernel = actor["layers_0"]["kernel"]  # on four features and a gene of four
    np.testing.assert_allclose(kernel.T @ kernel, 9 * np.eye(8), atol=1e-4)
    assert (actor["layers_1"]["scale"] == 1).all()
    assert not np.allclose(kernel, critic["layers_0"]["kernel"])


def test_widths_by_layer_and_forward_mode_through_the_networks():
    critic = Network(width=(9, 5, 3), conditioning="film", memory="gru")
    policy = first_policy(critic=critic, actor=Network(torso="lime", width=4), value_range=(0, 9))
    torso = policy.params["critic"]["torso"]
    assert [torso[f"layer_{i}"]["kernel"].shape for i in range(3)] == [(4, 9), (9, 5), (5, 3)]

    def actor(observation):
        variables = {"params": policy.params["actor"]}
        return policy.agent.actor.apply(variables, observation[None], policy.genes[:1]).entropy()

    for function in (policy.value, actor):
        forward, reverse = (jax.jit(way(function))(jnp.ones(4)) for way in (jax.jacfwd, jax.jacrev))
        np.testing.assert_allclose(forward, reverse, rtol=1e-3)
        assert np.abs(forward).min() > 0


def test_a_time_limit_truncates_and_an_edit_holds():
    env = corridor.Corridor()
    env.length, env.time_limit = 99, 5
    config = tiny(env, 60, gamma=0.9, learning_rate=0.01)
    result = train(config)
    np.testing.assert_allclose(result.metrics["episode_return"], -0.05, rtol=1e-4)
    assert result.policy.value([20]) == pytest.approx(-0.1, rel=0.1)
    env.time_limit = 7
    np.testing.assert_allclose(epo_jax.evaluate(result.policy, KEY), -0.07, rtol=1e-4)
