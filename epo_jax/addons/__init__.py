"""Optional parts of EPO. Each is a config class that fills in some of `AddOn`'s hooks."""

from epo_jax.addons.augment import Augment
from epo_jax.addons.curiosity import Curiosity
from epo_jax.addons.diversity import Diversity
from epo_jax.addons.plasticity import ShrinkAndPerturb
from epo_jax.addons.protocol import AddOn, AddOnOutput, AddOnState, Context
from epo_jax.addons.spr import SPR
from epo_jax.addons.vae import VAE

__all__ = [
    "SPR",
    "VAE",
    "AddOn",
    "AddOnOutput",
    "AddOnState",
    "Augment",
    "Context",
    "Curiosity",
    "Diversity",
    "ShrinkAndPerturb",
]
