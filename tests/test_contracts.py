"""A user's part that breaks its protocol is refused, in words that say how."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import epo_jax
from epo_jax import AddOn, AddOnOutput, AddOnState, ConfigError, Network, TimeStep
from examples.corridor import Corridor
from tests.helpers import tiny

SEEN = np.zeros(1, np.float32)


def remembering(self, key, state, action):
    self.last = action
    return state, TimeStep(SEEN, 0.0, False)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"action_space": None}, "has no action_space"),
        ({"step": None}, "has no step"),
        ({"action_space": lambda self: None}, "action_space is a method"),
        ({"time_limit": 0}, "time_limit=0 must be"),
        ({"reset": lambda self, key: SEEN}, r"reset must return \(state, observation\)"),
        ({"reset": lambda self: (0, SEEN)}, r"reset\(key\) must take those arguments"),
        ({"step": lambda self, k, s, a: (SEEN, s, 0.0, False, {})}, "TimeStep.*a tuple of 5"),
        ({"step": lambda self, k, s, a: (s, TimeStep(SEEN, 1 if a else 0, False))}, "jnp.where"),
        (
            {"step": lambda self, k, s, a: (s, TimeStep(jnp.ones(2), 0, False))},
            r"\(1,\) to .*\(2,\)",
        ),
        ({"step": lambda self, k, s, a: ((s, s), TimeStep(SEEN, 0, False))}, "state goes from"),
        ({"step": lambda self, k, s, a: (s, TimeStep(SEEN, jnp.ones(2), False))}, "reward must be"),
        ({"step": lambda self, k, s, a: (s, TimeStep(SEEN, np.random.rand(), False))}, "numpy"),
        ({"step": remembering}, "sets self.last"),
    ],
)
def test_environments(members, message):
    with pytest.raises(ConfigError, match=message):
        epo_jax.build(tiny(type("Broken", (Corridor,), members)()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"torso": nn.Dense}, "must be an instance of a flax.linen module"),
        ({"torso": nn.Sequential([nn.Dense(3), jnp.ravel])}, r"\(7, features\).*returns \(21,\)"),
        ({"torso": nn.Sequential([lambda x: (x, x)])}, "must return one array"),
        ({"torso": nn.Dropout(0.5, deterministic=False)}, "draws random numbers"),
        ({"torso": nn.BatchNorm(use_running_average=False)}, "LayerNorm would work"),
        ({"torso": nn.GRUCell(3)}, r"actor.torso must take one batch .* \(7, 8\)"),
        ({"encoder": nn.Sequential([lambda x: x["picture"]])}, r"actor.encoder .* \(7, 4\)"),
        ({"torso": nn.Dense(3), "depth": 3}, "cannot reach your own torso"),
        ({"torso": nn.Dense(2**30)}, "actor.torso needs about"),
        ({"width": (8, 0)}, "width=0 must be"),
        ({"width": ()}, "at least one"),
        ({"width": (8, 4), "torso": "lime"}, "same for all blocks"),
        ({"width": (8, 4), "depth": 3}, "Leave depth out"),
    ],
)
def test_networks(settings, message):
    with pytest.raises(ConfigError, match=message):
        epo_jax.build(tiny(actor=Network(**settings)))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"init": lambda *_: {}}, "mine.init must give AddOnState, not dict"),
        ({"init": lambda *_: AddOnState(params=1)}, "Floats would have gradients"),
        ({"init": lambda *_: AddOnState(per_env=jnp.ones(9))}, "per_env must start with the axes"),
        ({"on_rollout": lambda _, state, *__: state}, "must give AddOnOutput"),
        ({"on_rollout": lambda _, state, *__: AddOnOutput(state, 1.0)}, "rewards must have the"),
        ({"loss": lambda _, s, batch, *__: batch.reward}, r"mine.loss must have the shape \(\)"),
        ({"transform": lambda _, batch, *__: batch.replace(reward=0.0)}, "must keep all shapes"),
        ({"on_generation_end": lambda *_: AddOnState(shared=1)}, "shared goes from nothing"),
        ({"loss": lambda self, state: 0.0}, r"mine.loss must take \(self, state, batch, outputs"),
        ({"on_rolout": lambda *_: None}, "Did you mean 'on_rollout'"),
    ],
)
def test_add_ons(hooks, message):
    with pytest.raises(ConfigError, match=message):
        epo_jax.build(tiny(addons={"mine": type("Mine", (AddOn,), hooks)()}))


@pytest.mark.parametrize(
    ("addons", "message"),
    [
        ([AddOn()], "must be a dict"),
        ({"mine": AddOn}, "must be an instance"),
        ({"actor": AddOn()}, "is taken"),
        ({"a/b": AddOn()}, "my_bonus"),
    ],
)
def test_the_dict_of_add_ons(addons, message):
    with pytest.raises(ConfigError, match=message):
        tiny(addons=addons)


def test_an_add_on_that_needs_sequences_gets_them():
    class Ordered(AddOn):
        needs_sequences = True

        def loss(self, state, batch, outputs, key, context):
            shapes.add(batch.reward.shape)

    shapes = set()
    init, step = epo_jax.build(tiny(addons={"mine": Ordered()}), devices=jax.devices()[:1])
    shapes.clear()
    jax.eval_shape(lambda: step(init(jax.random.key(0))))
    assert shapes == {(16, 2, 4)}
