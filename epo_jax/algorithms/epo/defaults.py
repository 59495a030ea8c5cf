"""What "auto" stands for in EPO's settings. It follows the spaces, and never a task's name."""

import math
from typing import TYPE_CHECKING, Any

from epo_jax.addons import Curiosity
from epo_jax.algorithms.common import is_game_screen, only_picture
from epo_jax.envs import Task
from epo_jax.ops.genetics import Evolution
from epo_jax.population.master import Master
from epo_jax.population.traits import Traits
from epo_jax.settings import is_auto

if TYPE_CHECKING:
    from epo_jax.algorithms.epo.config import Config

NOT_WITH_TRAITS = ("diversity", "gene_learning", "unit_genes", "fitness", "fitness_episodes")
"""These need genes that always differ."""


def population(config: "Config") -> dict[str, Any]:
    """Explorers with a master, unless the user has set up a pool of their own."""
    own = (*NOT_WITH_TRAITS, "gene_initializer", "evolution", "master")
    values = {name: getattr(config, name) for name in own}
    own_pool = values.pop("fitness_episodes") > 1 or any(values.values())
    usual = None if own_pool or config.pool_size == 1 else Traits()
    traits = usual if is_auto(config.traits) else config.traits
    master = Master(followers=0, entropy_weight=0) if traits else None
    return {"traits": usual, "master": master, "evolution": Evolution()}


def addons(config: "Config") -> dict[str, Any]:
    """For a config whose `muon` is settled. Curiosity's forward models must keep up with it."""

    def settled(addon: Any) -> Any:
        if not isinstance(addon, Curiosity):
            return addon
        quick = config.muon and addon.method != "rnd"  # whose bonus would fade too soon
        return addon.where_auto(learning_rate=3e-3 if quick else 3e-4)

    named = config.addons and {name: settled(addon) for name, addon in config.addons.items()}
    return {"curiosity": settled(config.curiosity), "addons": named}


def learner(config: "Config", env: Task) -> dict[str, Any]:
    # Muon's large steps were tuned on our own dense layers alone.
    suits_muon = config.optimizer is None and config.actor.torso == config.critic.torso == "mlp"
    muon = suits_muon if is_auto(config.muon) else config.muon
    chosen = {
        "muon": suits_muon,
        "learning_rate": 5e-3 if muon else 8e-4,
        "schedule": "linear" if config.optimizer is None else "constant",  # it may have its own
        "stagger_episodes": True,
        # Entropy adds up over an action's parts, while each one's share in the advantage shrinks.
        "entropy_weight": 0.03 / math.sqrt(len(env.actions.choices) + env.actions.numbers),
    }
    chosen["normalize_observations"] = not is_game_screen(env)
    if only_picture(env):
        return chosen | {"epochs": 2, "gae_lambda": 0.7}
    return chosen | {"epochs": 4, "gae_lambda": 0.95}
