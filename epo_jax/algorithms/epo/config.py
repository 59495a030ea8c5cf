"""EPO's settings."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import numpy as np
from jax import Array

from epo_jax.addons import SPR, VAE, AddOn, Augment, Curiosity, Diversity, ShrinkAndPerturb
from epo_jax.agents.option_critic import Options
from epo_jax.algorithms.common import AgentSettings
from epo_jax.algorithms.epo import defaults
from epo_jax.algorithms.evaluation import Evaluated
from epo_jax.envs import Task
from epo_jax.networks import Network
from epo_jax.ops.genetics import Evolution
from epo_jax.population.master import Master
from epo_jax.population.pool import GeneLearning
from epo_jax.population.traits import Traits
from epo_jax.settings import (
    AUTO,
    AboveOne,
    ConfigError,
    Count,
    Finite,
    Fraction,
    Length,
    NonNegative,
    Positive,
    Several,
    is_tracer,
)

# The run has groups of weights, or losses, by these names.
_TAKEN = ("actor", "critic", "encoder", "critic_encoder", "genes", "policy", "value", "spread")
_VAE_LATENTS = 128


class Config(Evaluated, AgentSettings):
    """Everything that decides a run, apart from its key. Change it with `dataclasses.replace`.

    >>> Config(env="CartPole-v1", total_steps=1e5).total_steps
    100000
    """

    # Sizes
    total_steps: Length = 1_000_000
    """Environment steps to train for, rounded down to whole generations, and at least one."""
    num_envs: Count | None = None
    """Environments over all genes and devices. None is the first size from 64 that divides."""
    rollout_length: Count = 64
    """Steps that each environment takes in a generation."""
    epochs: Count = AUTO
    """Passes over a generation's steps."""
    minibatches: Count | None = None
    """Gradient steps in each epoch. None: the most that divides, up to 8, or 4 with Muon."""
    stagger_episodes: bool = AUTO
    """Whether first episodes are cut at evenly spread steps, so that later ones are out of step."""

    # Population
    num_genes: Count = 8
    """Genes that share the actor and critic. 1 is plain PPO."""
    gene_size: Count = 4
    """Numbers in each gene."""
    evolution: Evolution | None = AUTO
    """The genetic algorithm. None keeps the genes as they were drawn."""
    master: Master | None = AUTO
    """The paper's master agent."""
    traits: Traits | None = AUTO
    """Heritable ways of exploring, which genes take up where returns are flat."""
    gene_learning: GeneLearning | None = None
    """Trainable genes."""
    gene_initializer: Callable[[Array, tuple[int, int]], Array] | None = None
    """Your own first genes, from a key and their shape. None draws them from N(0, 1)."""
    gene_scale: Positive = 1.0
    """A factor on the first genes. Small ones pull less on the networks; shrink `mutation` too."""
    unit_genes: bool = False
    """Whether genes are kept at length 1."""
    sampled_latents: bool = False
    """Whether each episode draws a gene from N(0, 1). There is then no pool, and no evolution."""
    fitness: Callable[[Array], Array] | None = None
    """Your own fitness, from a round's returns, [genes, episodes], to [genes]. None: the mean."""
    fitness_episodes: Count = 1
    """Episodes that every environment must finish before fitness is updated."""
    same_starts: bool = True
    """Whether all genes start their episodes from the same states. Not so with `traits`."""

    # Networks
    critic: Network = Network()
    """The critic's shape."""
    share_encoder: bool = True
    """Whether an actor and a critic that both have an encoder use the same one."""
    freeze_encoder: bool = False
    """Whether encoders keep the weights that they start with."""
    options: Options | None = None
    """The option-critic, in place of one policy for each gene."""
    temperature: NonNegative = 1.0
    """Above 1 sampled actions are more random, below 1 less, and at 0 greedy."""

    # Advantages and losses
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = AUTO
    """GAE's trade between bias, at 0, and variance, at 1."""
    bootstrap_truncated: bool = True
    """Whether value goes on past a time limit. Turn it off where the limit is part of the task."""
    policy_loss: Literal["ppo", "spo", "hpo"] = "ppo"
    """The actor's surrogate loss."""
    clip: Positive = 0.2
    """The surrogate's ε: how far a probability ratio may move from 1."""
    clip_high: Positive | None = None
    """A separate ε for ratios that rise. None is `clip`."""
    dual_clip: AboveOne | None = None
    """Caps the loss of a negative advantage A at this times |A|. Not for "hpo"."""
    normalize_advantages: bool = True
    """Whether each minibatch's advantages are brought to mean 0 and deviation 1."""
    entropy_weight: NonNegative = AUTO
    """The weight of the entropy bonus."""
    value_loss: Literal["hl_gauss", "mse"] = "hl_gauss"
    """The critic's loss: cross-entropy over bins of value, or squared error."""
    value_bins: Several = 64
    """Bins of the HL-Gauss critic."""
    value_range: tuple[Finite, Finite] | None = None
    """The lowest and highest value that the critic spans. None follows the returns."""
    value_clip: Literal["improved", "classic"] | None = None
    """How the critic is kept near its old values, if it is. "classic" needs "mse"."""
    value_clip_range: Positive = 0.8
    """How near, in reward units."""
    critic_ema: Fraction | None = None
    """The decay of an averaged copy of the critic that then values the rollouts. None has none."""

    # Optimiser
    learning_rate: NonNegative = AUTO
    """The optimiser's step size."""
    muon: bool = AUTO
    """Whether hidden layers' matrices take Muon's orthogonal steps, of about AdamW's size."""
    critic_learning_rate: NonNegative | None = None
    """The critic's step size. None is `learning_rate`."""
    critic_weight_decay: NonNegative | None = None
    """The critic's weight decay. None is `weight_decay`."""
    schedule: Literal["constant", "linear", "cosine", "kl"] = AUTO
    """Whether step sizes stay, fall to 0 over `total_steps`, or adapt to each epoch's KL."""
    kl_target: Positive = 0.016
    """For "kl": steps shrink by 1.5 above twice this, and grow by 1.5 below half of it."""
    max_grad_norm: Positive | None = 1.0
    """The bound on the norm of each network's gradient. None has none."""

    # Add-ons
    diversity: Diversity | None = None
    """A reward for behaviour that tells the genes apart."""
    spr: SPR | None = None
    """A self-predictive loss on the actor's hidden state."""
    curiosity: Curiosity | None = None
    """A reward for surprise."""
    augment: Augment | None = None
    """Random changes to the pictures that the networks learn from."""
    shrink_and_perturb: ShrinkAndPerturb | None = None
    """Periodic shrinking of the weights, with noise."""
    vae: VAE | None = None
    """Reconstruction losses on two augmented views. Networks without an encoder get one."""
    addons: Mapping[str, AddOn] | None = None
    """Your own add-ons, by name. Each one's loss is the metric `<name>_loss`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = self.value_range
        if ends is not None and not is_tracer(ends) and np.any(ends[0] >= ends[1]):
            raise ConfigError(f"value_range={ends} must rise, such as (0, 500).")
        if self.value_clip == "classic" and self.value_loss != "mse":
            raise ConfigError(
                "value_clip='classic' leaves an HL-Gauss critic without a gradient. "
                "value_loss='mse' or value_clip='improved' would work."
            )
        if self.dual_clip is not None and self.policy_loss == "hpo":
            raise ConfigError("dual_clip does not apply to policy_loss='hpo'. Use dual_clip=None.")
        for name in ("critic_learning_rate", "critic_weight_decay"):
            settable = self.optimizer is None or (callable(self.optimizer) and "rate" in name)
            if getattr(self, name) is not None and not settable:
                raise ConfigError(f"{name} cannot reach your own optimizer. Use {name}=None.")
        if self.muon and self.optimizer is not None:
            raise ConfigError(
                "muon=True and your own optimizer exclude each other. Use muon=False."
            )
        if self.addons is not None:
            self._check_addons(self.addons)
            object.__setattr__(self, "addons", dict(self.addons) or None)

    def resolved(self, env: Task | None = None) -> Self:
        learner = defaults.learner(self, env or self.make_env())
        networks: dict[str, Any] = {
            role: network.where_auto(layer_norm=network.torso == "mlp")
            for role, network in (("actor", self.actor), ("critic", self.critic))
        }
        if self.vae:
            networks = {role: x.with_encoder(_VAE_LATENTS) for role, x in networks.items()}
        config = self.where_auto(**learner, **defaults.population(self))
        return AgentSettings.resolved(
            dataclasses.replace(config, **networks, **defaults.addons(config))
        )

    @property
    def pool_size(self) -> int:
        """The genes that play side by side."""
        return 1 if self.sampled_latents else self.num_genes

    @property
    def all_addons(self) -> dict[str, AddOn]:
        """In the order in which they are called: the built-in ones, then the user's by name."""
        return self._addon_fields | dict(sorted((self.addons or {}).items()))

    @property
    def needs_sequences(self) -> bool:
        """Whether minibatches keep each environment's steps together."""
        recurrent = bool(self.actor.memory or self.critic.memory)
        return recurrent or any(addon.needs_sequences for addon in self.all_addons.values())

    @property
    def conditioned_networks(self) -> dict[str, Network]:
        """The actor and the critic, each with the usual conditioning where it names none."""
        networks = {"actor": self.actor, "critic": self.critic}
        for role, network in networks.items():
            usual: Any = "film" if network.torso == "lime" and not self.sampled_latents else "add"
            usual = usual if isinstance(network.torso, str) else "concat"
            networks[role] = dataclasses.replace(
                network, conditioning=network.conditioning or usual
            )
        return networks

    @property
    def _addon_fields(self) -> dict[str, AddOn]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, AddOn)}

    def _check_addons(self, addons: Any) -> None:
        if not isinstance(addons, Mapping):
            raise ConfigError(f"addons={addons!r} must be a dict, such as {{'bonus': Bonus()}}.")
        for name, addon in addons.items():
            if not isinstance(name, str) or not name.isidentifier():
                raise ConfigError(f"addons has the name {name!r}. One like 'my_bonus' would work.")
            by_options = self.options and name in ("option", "termination")
            if name in _TAKEN or name in self._addon_fields or by_options:
                raise ConfigError(f"addons has the name {name!r}, which is taken. Use another.")
            if not isinstance(addon, AddOn):
                raise ConfigError(
                    f"addons[{name!r}]={addon!r} must be an instance of a subclass of AddOn."
                )
