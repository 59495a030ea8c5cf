"""The actor and the critic, as flax modules with pure `init` and `apply`."""

from epo_jax.networks.config import Network
from epo_jax.networks.heads import Actor, Critic

__all__ = ["Actor", "Critic", "Network"]
