"""The experiments: for each table, its rows, and in each row a config for each column."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.learning import tasks, untuned
from benchmarks.rescaled import Rescaled
from epo_jax import (
    VAE,
    Augment,
    Config,
    Curiosity,
    ESConfig,
    Network,
    Options,
    PretrainConfig,
    SACConfig,
    preset,
)
from epo_jax.presets import TUNED
from epo_jax.wrappers import Randomize
from examples import lunar_lander, playground
from examples import options as four_rooms
from tests.probes import Canvas

change = dataclasses.replace


class Row(NamedTuple):
    configs: dict[str, Any]
    seeds: int = 5
    target: float | None = None
    tested_on: dict[str, Any] | None = None  # `evaluate`'s arguments for another environment
    first_seed: int = 400
    metric: str | None = None  # to score by late in training, in place of the greedy return
    encoders: dict[str, Any] | None = None  # by column: the config whose policy it starts from


def both(**shape) -> dict[str, Network]:
    return {"actor": Network(**shape), "critic": Network(**shape)}


TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200}
ES_ON_PENDULUM = {"generations": 400, "sigma": 0.4, "learning_rate": 0.05}
GLITCHES = {
    "observation + 1e3": {"observation_glitch": 1e3},
    "observation − 1e9": {"observation_glitch": -1e9},
    "reward + 1e3": {"reward_glitch": 1e3},
    "reward − 1e3": {"reward_glitch": -1e3},
    "reward + 1e9": {"reward_glitch": 1e9},
    "reward − 1e9": {"reward_glitch": -1e9},
}


def defaults() -> dict[str, Row]:
    changes = {
        "rewards × 1000": {"reward_scale": 1e3},
        "rewards × 0.001": {"reward_scale": 1e-3},
        "observations + 1000": {"observation_shift": 1e3},
    }
    rows = {}
    for name, target in TARGETS.items():
        env = Rescaled(name)
        changed = {column: Config(env=env, env_params=params) for column, params in changes.items()}
        rows[name] = Row({"as it is": Config(env=name), **changed}, target=target)
    return rows


def _with_glitches(config: Any) -> dict[str, Any]:
    """One step in 100,000 is off, at random times from the first generation to the last."""
    env = Rescaled(config.env)
    return {name: change(config, env=env, env_params=params) for name, params in GLITCHES.items()}


def glitches() -> dict[str, Row]:
    return {env: Row(_with_glitches(Config(env=env)), target=x) for env, x in TARGETS.items()}


def strategy_glitches() -> dict[str, Row]:
    configs = {env: ESConfig(env=env) for env in TARGETS}
    # The defaults do not swing the pendulum up, with glitches or without.
    configs["Pendulum-v1"] = ESConfig(env="Pendulum-v1", **ES_ON_PENDULUM)
    return {
        env: Row({"none": config} | _with_glitches(config), target=TARGETS[env], first_seed=200)
        for env, config in configs.items()
    }


def rare_rewards() -> dict[str, Row]:
    """Random play finds the treasure once in 2,000, 10,000 and 50,000 steps."""

    def sea(size: int, cost: float) -> Config:
        return Config(
            env="DeepSea-bsuite", env_kwargs={"size": size}, total_steps=3e5, epochs=2,
            env_params={"unscaled_move_cost": cost},
        )  # fmt: skip

    seas = {"size 8": sea(8, 0.01), "size 10": sea(10, 0.01), "size 12, free moves": sea(12, 0.0)}
    return {"DeepSea-bsuite": Row(seas, 20, 0.9)}


def presets() -> dict[str, Row]:
    return {
        env: Row({"EPO": preset(env), "PPO": preset(env, "ppo")}, 10, first_seed=200)
        for env in TUNED
    }


def _untuned(tasks: dict[str, dict], columns: Callable, seeds: int) -> dict[str, Row]:
    return {name: Row(columns(Config(**task)), seeds) for name, task in tasks.items()}


def small_tasks() -> dict[str, Row]:
    return _untuned(untuned.SMALL, untuned.rivals, 10)


def large_tasks() -> dict[str, Row]:
    return _untuned(untuned.LARGE, untuned.rivals, 5)


def ablation() -> dict[str, Row]:
    return _untuned(untuned.SMALL, untuned.ablations, 10)


def sizes() -> dict[str, Row]:
    """The defaults with other sizes than they were tuned at."""
    wide = Config(env="Pendulum-v1", num_envs=1024, rollout_length=16)
    short = Config(env="Breakout-MinAtar", total_steps=3e6)
    return {
        "Pendulum, 1,024 environments × 16 steps": Row({"default": wide}, 10, -165),
        "Breakout, 3M steps": Row({"default": short}, 5, 40),
    }


def strategies() -> dict[str, Row]:
    tasks = [
        ("CartPole-v1", "es", 475),
        ("Acrobot-v1", "es", -100),
        ("MountainCarContinuous-v0", "es", 90),
        ("MountainCarContinuous-v0", "nsr", 90),
    ]
    return {
        f"{env}, {variant}": Row(
            {"defaults": ESConfig(env=env, variant=variant)}, target=target, first_seed=200
        )
        for env, variant, target in tasks
    }


def memory() -> dict[str, Row]:
    def agents(config: Config) -> dict[str, Config]:
        return {
            kind or "none": change(config, **both(memory=kind, width=32))
            for kind in (None, "gru", "lstm")
        }

    chain = Config(env="MemoryChain-bsuite", env_params={"memory_length": 10}, total_steps=3e5)
    bandit = Config(env="BernoulliBandit-misc", total_steps=5e5, rollout_length=100)
    return {chain.env: Row(agents(chain), target=0.9), bandit.env: Row(agents(bandit), target=85)}


def curiosity() -> dict[str, Row]:
    """With one gene, since explorers would find the treasure by themselves."""
    sea = Config(**untuned.SMALL["DeepSea 20"], num_genes=1)
    rows = {}
    for method in (None, "rnd", "icm", "micm", "disagreement"):
        config = change(sea, curiosity=method and Curiosity(method=method))
        first_seed = 600 if method == "rnd" else 500  # its rate was chosen after those were seen
        rows[method or "none"] = Row({"DeepSea 20": config}, target=0.9, first_seed=first_seed)
    return rows


def encoders() -> dict[str, Row]:
    rows = {}
    for env in ("Asterix-MinAtar", "SpaceInvaders-MinAtar"):
        config = Config(env=env)
        columns = {
            "conv, 1M steps": change(config, **both(width=32, depth=1, encoder="conv")),
            "MLP, 1M steps": config,
            "MLP, 3M steps": change(config, total_steps=3e6),
        }
        rows[env] = Row(columns, seeds=3)
    return rows


def augmentation() -> dict[str, Row]:
    """Trained on bars in the middle, and tested on bars up to 3 pixels off it."""
    config = Config(
        env=Canvas(), total_steps=1e5, rollout_length=16, **both(width=32, depth=1, encoder="conv")
    )
    configs = {"none": config, "crop": change(config, augment=Augment(reach=3))}
    configs["crop, with a VAE"] = change(configs["crop"], vae=VAE())
    return {"shifted bars": Row(configs, tested_on={"env": Canvas(shift=3)})}


def options() -> dict[str, Row]:
    chain = memory()["MemoryChain-bsuite"].configs["gru"]
    tasks = {
        "FourRooms": (four_rooms.CONFIG, 0.95),
        "Pendulum": (Config(env="Pendulum-v1"), -200),
        "MemoryChain, with a GRU": (chain, 0.9),
    }
    return {
        name: Row({"options": change(config, options=Options())}, target=target)
        for name, (config, target) in tasks.items()
    }


def sac() -> dict[str, Row]:
    def algorithms(env: str, steps: int, every: int, decoder: Any = None) -> dict[str, Any]:
        shared = {"env": env, "total_steps": steps, "evaluate_every": every}
        networks = both(encoder="conv") if decoder else {}
        return {
            "SAC": SACConfig(**shared, decoder=decoder),
            "PPO": Config(**shared, **networks, num_genes=1, num_envs=16),
        }

    tasks = {
        "CartPole, 150k steps": (algorithms("CartPole-v1", 150_000, 4096), 475),
        "Acrobot, 150k steps": (algorithms("Acrobot-v1", 150_000, 4096), -100),
        "Catch from pixels, 60k steps": (
            algorithms("Catch-bsuite", 60_000, 2048, "deterministic"),
            0.9,
        ),
    }
    return {name: Row(x, target=target, first_seed=500) for name, (x, target) in tasks.items()}


def pretraining() -> dict[str, Row]:
    narrow = Network(encoder="conv", latents=8)
    settings = {"env": tasks.Static, "actor": narrow}
    frozen = Config(**settings, critic=narrow, freeze_encoder=True, num_genes=1, total_steps=1.5e5)
    encoders = {
        method: PretrainConfig(**settings, method=method, total_steps=1e5)
        for method in ("vae", "inverse")
    }
    columns = dict.fromkeys(["random", *encoders], frozen)
    return {"A square in static": Row(columns, encoders=encoders, first_seed=500)}


def ndigo() -> dict[str, Row]:
    """Fewer environments give its model more gradient steps."""
    sea = Config(
        env="DeepSea-bsuite", env_kwargs={"size": 14}, num_genes=1, num_envs=16, total_steps=2e5
    )
    curious = change(sea, curiosity=Curiosity(method="ndigo", horizon=3, belief_size=64))
    return {"DeepSea 14": Row({"none": sea, "ndigo": curious}, target=0.9, first_seed=500)}


def noisy_screen() -> dict[str, Row]:
    maze = Config(env=tasks.NoisyScreen, num_genes=1, total_steps=3e5)
    bonuses = {
        "none": None,
        "a forward model": Curiosity(method="icm", forward_share=1),  # whose features stay random
        "icm": Curiosity(method="icm"),
        "ndigo": Curiosity(method="ndigo"),
    }
    columns = {name: change(maze, curiosity=bonus) for name, bonus in bonuses.items()}
    return {
        "Paintings seen in an episode": Row(columns, first_seed=500, metric="info/paintings"),
        "Share of steps at the screen": Row(columns, first_seed=500, metric="info/watching"),
    }


def other_libraries() -> dict[str, Row]:
    return {
        "LunarLander-v3": Row({"the example": lunar_lander.CONFIG}, 3, 200),
        "CartpoleBalance": Row({"the example": playground.CONFIG}, 3),
    }


def craftax() -> dict[str, Row]:
    config = Config(env="craftax:Craftax-Classic-Symbolic-v1")
    return {"Craftax-Classic, 1M steps": Row({"default": config}, 3)}


def brax() -> dict[str, Row]:
    config = Config(env="brax:inverted_pendulum", total_steps=3e5)
    return {"inverted_pendulum, 300k steps": Row({"default": config}, 3)}


def puzzles() -> dict[str, Row]:
    snake = Config(env="jumanji:Snake-v1", **both(encoder="conv", depth=1))
    return {
        "Snake, 1M steps": Row({"default": snake}, 3),
        "2048, 1M steps": Row({"default": Config(env=tasks.Refereed())}, 3),
    }


def privileged() -> dict[str, Row]:
    def critics(steps: int) -> dict[str, Config]:
        config = Config(env=tasks.NoisySensors(), total_steps=steps)
        blind = change(config, critic=Network(reads=("state",)))
        return {"sensors alone": blind, "privileged critic": config}

    return {f"{steps:,} steps": Row(critics(steps), 10) for steps in (100_000, 200_000, 400_000)}


def randomized() -> dict[str, Row]:
    plain = Config(env="CartPole-v1", total_steps=3e5)
    configs = {"plain": plain, "Randomize": change(plain, env=Randomize(plain.env, tasks.any_pole))}
    return {
        f"length {length}": Row(
            configs,
            10,
            tested_on={"env": plain.env, "env_params": tasks.pole(length)},
            first_seed=500,
        )
        for length in (0.5, 4.0, 6.0)
    }


SUITES: dict[str, Callable[[], dict[str, Row]]] = {
    suite.__name__: suite
    for suite in (
        defaults, glitches, strategy_glitches, rare_rewards, presets, small_tasks, large_tasks,
        ablation, sizes, strategies, memory, curiosity, encoders, augmentation, other_libraries,
        options, sac, pretraining, ndigo, noisy_screen,
        craftax, brax, puzzles, privileged, randomized,
    )
}  # fmt: skip
WITH_RANDOM = ("craftax", "brax", "puzzles")
