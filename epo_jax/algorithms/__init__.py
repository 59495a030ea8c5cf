"""The algorithms. Each is a `Trainer`."""

from typing import Any

from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.generation import EPO
from epo_jax.algorithms.es.config import ESConfig
from epo_jax.algorithms.es.generation import ES
from epo_jax.algorithms.pretrain.config import PretrainConfig
from epo_jax.algorithms.pretrain.generation import Pretrain
from epo_jax.algorithms.sac.config import SACConfig
from epo_jax.algorithms.sac.generation import SAC
from epo_jax.algorithms.trainer import Trainer

TRAINERS: dict[type, type[Trainer]] = {
    Config: EPO,
    ESConfig: ES,
    SACConfig: SAC,
    PretrainConfig: Pretrain,
}


def config_class(name: str) -> Any:
    """That of the algorithm which a run's folder names."""
    return next(cls for cls, trainer in TRAINERS.items() if trainer.name == name)
