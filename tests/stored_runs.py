"""The runs in `tests/stored`, as the calls that made them.

`JAX_NUM_CPU_DEVICES=2 python -m tests.stored_runs FOLDER` stores them with the installed version,
beside what their policies answered. A folder that a release wrote is never written again.
"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import gymnax
import jax
import numpy as np
import optax
from gymnasium import spaces
from gymnax.wrappers.purerl import StickyActionWrapper

import epo_jax
from epo_jax import Config, Curiosity, Diversity, ESConfig, Evolution, Network

GENERATIONS = 3


class Ladder(gymnasium.Env):
    """Shows a rung that is counted from 1, and two dials."""

    observation_space = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3])])
    action_space = spaces.MultiDiscrete([2, 2])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.rung = 1
        return self.show(), {}

    def step(self, action):
        self.rung += int(action[0])
        return self.show(), float(action[1]), self.rung == 3, False, {}

    def show(self):
        return self.rung, self.np_random.integers([2, 3])


class Run(NamedTuple):
    config: Any
    devices: int = 1
    init: str | None = None  # the stored run whose policy it started from


def epo(env, network=None, **changes):
    network = Network(**{"width": 4, "depth": 1} | (network or {}))
    sizes = {"num_genes": 4, "num_envs": 8, "rollout_length": 8, "epochs": 1, "minibatches": 1}
    sizes |= {"value_bins": 8, "learning_rate": 0.01}
    return Config(env=env, actor=network, critic=network, **sizes | changes)


def es(env, variant, memory=None, **changes):
    sizes = {"population": 4, "test_episodes": 2, "archive_size": 4, "meta_population": 2}
    actor = Network(width=4, depth=1, memory=memory)
    return ESConfig(env=env, variant=variant, actor=actor, **sizes | changes)


SHORT = {"max_steps_in_episode": 6}
RUNS = {
    "one-gene": Run(epo("CartPole-v1", num_genes=1, schedule="linear")),
    "init": Run(epo("CartPole-v1", num_genes=1, schedule="linear"), init="one-gene"),
    "master": Run(
        epo(
            "Pendulum-v1",
            env_params=SHORT,
            master=epo_jax.Master(trace=0.5),
            diversity=Diversity(time_gap=3, width=4, depth=1),
            spr=epo_jax.SPR(action_size=2),
            curiosity=Curiosity(method="icm", width=4),
            shrink_and_perturb=epo_jax.ShrinkAndPerturb(every=2),
            gene_learning=epo_jax.GeneLearning(spread_weight=1),
            evolution=Evolution(spread=0, islands=2, power_law=epo_jax.PowerLaw()),
            critic_ema=0.9,
            schedule="kl",
        ),
        devices=2,
    ),
    "pictures": Run(
        dataclasses.replace(
            epo("Breakout-MinAtar", {"width": 2, "encoder": "conv", "memory": "lstm"}),
            critic=Network(width=2, depth=1, encoder="conv", memory="gru"),
            share_encoder=False,
            augment=epo_jax.Augment(),
            curiosity=Curiosity(width=2),
            evolution=Evolution(spread=0, firefly=epo_jax.Firefly()),
        )
    ),
    "latents": Run(
        epo(
            "Pendulum-v1",
            {"torso": "lime"},
            env_params=SHORT,
            sampled_latents=True,
            diversity=Diversity(width=4, depth=1),
            curiosity=Curiosity(method="disagreement", width=4, models=2),
            continuous_head="beta",
            value_loss="mse",
            value_range=(-50, 0),
            value_clip="classic",
            optimizer=optax.lion,
        )
    ),
    "wrapper": Run(
        epo(
            StickyActionWrapper(gymnax.make("CartPole-v1")[0], 0.25),
            {"conditioning": "film"},
            env_params=SHORT,
            fitness=lambda returns: returns.min(axis=1),
            fitness_episodes=2,
            gene_initializer=jax.nn.initializers.uniform(1),
            unit_genes=True,
            evolution=Evolution(trigger=lambda fitness: fitness.max() > 0),
        )
    ),
    "gymnasium": Run(epo("gymnasium:FrozenLake-v1", env_kwargs={"is_slippery": False})),
    "gymnasium-instance": Run(epo(Ladder())),
    "playground": Run(epo("playground:CartpoleBalance", env_kwargs={"episode_length": 6})),
    "es": Run(es("CartPole-v1", "es")),
    "ns": Run(es("Pendulum-v1", "ns", env_params=SHORT, continuous_head="beta")),
    "nsr": Run(es("CartPole-v1", "nsr", behavior=lambda episode: episode.observations[2])),
    "nsra": Run(es("CartPole-v1", "nsra", "gru", optimizer=optax.adam), devices=2),
}


def train(name, root, generations=GENERATIONS):
    config, devices, init = RUNS[name]
    if isinstance(config, ESConfig):
        config = dataclasses.replace(config, generations=generations)
    else:
        steps = generations * config.num_envs * config.rollout_length
        config = dataclasses.replace(config, total_steps=steps)
    return epo_jax.train(
        config, jax.random.key(7), run_dir=root / name, devices=jax.devices("cpu")[:devices],
        init=init and load(init, root).policy, progress=False,
    )  # fmt: skip


def load(name, root):
    env = RUNS[name].config.env
    return epo_jax.load(root / name, env=None if isinstance(env, str) else env)


def observations(name):
    rng, env = np.random.default_rng(0), RUNS[name].config.env
    if name == "gymnasium":
        return rng.integers(16, size=6)
    if name == "gymnasium-instance":
        return rng.integers(1, 4, size=6), rng.integers([2, 3], size=(6, 2))
    if name == "pictures":
        return np.float32(rng.random((6, 10, 10, 4)) < 0.2)
    size = {"Pendulum-v1": 3, "playground:CartpoleBalance": 5}.get(env, 4)
    return np.float32(rng.normal(size=(6, size)) / 4)


def answers(name, result):
    """What a run's policies do in two steps, so that any memory is read too, and its metrics."""

    @jax.jit
    def ask(policy, seen):
        first, memory = policy.act(seen)
        found = {"first": first, "greedy": policy.act(seen, memory, reward=1.0)[0]}
        found["sampled"] = policy.act(seen, memory, jax.random.key(0), gene=0, reward=1.0)[0]
        if not isinstance(RUNS[name].config, ESConfig):
            found["values"] = policy.value(seen, memory, reward=1.0)
        return found

    seen = observations(name)
    found = {"policy": ask(result.policy, seen), "best_policy": ask(result.best_policy, seen)}
    return jax.tree.map(lambda x: np.asarray(x).tolist(), found | {"metrics": result.metrics})


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir()
    for name in RUNS:
        (root / f"{name}.json").write_text(json.dumps(answers(name, train(name, root))) + "\n")
        (root / name / ".epo_jax.lock").unlink(missing_ok=True)
