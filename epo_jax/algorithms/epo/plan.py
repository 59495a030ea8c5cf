"""A config resolved into sizes and components. The rest of EPO reads these, and few settings."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import Array

from epo_jax.addons import Context
from epo_jax.addons.group import AddOns
from epo_jax.agents.actor_critic import ActorCritic
from epo_jax.agents.option_critic import OptionCritic
from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.averaging import AveragedCritic, LatestCritic
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.schedules import CURVES, Decay, KLSchedule, Schedule
from epo_jax.algorithms.starting import actor_only
from epo_jax.algorithms.trainer import Trainer
from epo_jax.data.batch import Minibatches
from epo_jax.naming import static
from epo_jax.networks import Critic
from epo_jax.ops.values import ValueRange
from epo_jax.population.explorers import Explorers
from epo_jax.population.fitness import Scoring
from epo_jax.population.master import PoolWithMaster
from epo_jax.population.pool import Pool
from epo_jax.population.protocol import Population, SampledLatents


class Plan(Trainer, abc.ABC):
    config: Config
    envs: int = static()  # of one gene on one device
    minibatch_count: int = static()

    @property
    def steps_per_generation(self) -> int:
        return self.devices * self.config.pool_size * self.envs * self.config.rollout_length

    @property
    def shape(self) -> tuple[int, int]:
        """[environments, genes] on one device."""
        return self.envs, self.config.pool_size

    @property
    def agent_settings(self) -> dict[str, Any]:
        settings = super().agent_settings | {"temperature": self.config.temperature}
        if options := self.config.options:
            settings |= {"option_cost": options.cost, "option_entropy": options.entropy_weight}
        return settings

    @property
    def new_agent(self) -> ActorCritic:
        config = self.config
        low, high = jnp.array(config.value_range or (0, 0), jnp.float32)
        bins = config.value_bins if config.value_loss == "hl_gauss" else 1
        agent = actor_only(config, self.env, self.population.own_noise).replace(
            critic=Critic(config.critic, bins),
            value_range=ValueRange(low, high, fixed=config.value_range is not None),
            temperature=jnp.asarray(config.temperature),
            share_encoder=config.share_encoder,
        )
        return OptionCritic.of(agent, config.options) if config.options else agent

    @property
    def population(self) -> Population:
        config = self.config
        if config.sampled_latents:
            return SampledLatents(config.gene_size)
        if config.num_genes == 1:
            return Population()
        settings: dict[str, Any] = {
            "shape": (config.num_genes, config.gene_size),
            "evolution": config.evolution,
            "learning": config.gene_learning,
            "initializer": config.gene_initializer,
            "scale": config.gene_scale,
            "unit_genes": config.unit_genes,
        }
        master = config.master
        pool = PoolWithMaster(**settings, master=master) if master else Pool(**settings)
        return Explorers(pool, config.traits, self.axis) if config.traits else pool

    @property
    def same_starts(self) -> bool:
        """Shared starts serve only to compare genes in rounds."""
        return self.config.same_starts and self.population.in_rounds

    @property
    def scoring(self) -> Scoring:
        config = self.config
        rules = config.fitness_episodes, self.same_starts, config.fitness, self.env.time_limit
        return Scoring(self.population.in_rounds, *rules, self.axis)

    @property
    def minibatches(self) -> Minibatches:
        config = self.config
        sizes = config.rollout_length, self.envs, self.minibatch_count, config.epochs
        return Minibatches(*sizes, config.needs_sequences)

    @property
    def schedule(self) -> Schedule:
        config = self.config
        if config.schedule == "kl":
            return KLSchedule(config.kl_target, config.learning_rate, self.minibatch_count)
        return Decay(CURVES[config.schedule]) if config.schedule in CURVES else Schedule()

    @property
    def critic_average(self) -> LatestCritic:
        decay = self.config.critic_ema
        return LatestCritic() if decay is None else AveragedCritic(decay)

    @property
    def addons(self) -> AddOns:
        return AddOns(self.config.all_addons)

    def context(self, policy: Policy, generation: Array) -> Context:
        return Context(policy, generation, self.shape, self.axis)
