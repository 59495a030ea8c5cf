"""EPO as a `Trainer`: one generation, as one device runs it."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import canonicalize, fault, generation_count
from epo_jax.algorithms.epo import checks, screening, sizing
from epo_jax.algorithms.epo.config import Config
from epo_jax.algorithms.epo.hooks import end_generation
from epo_jax.algorithms.epo.learning import learn, trainable
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.screening import Weights
from epo_jax.algorithms.epo.state import (
    EPOState,
    PerDevice,
    Shared,
    first_state,
    joined_addons,
    split_addons,
)
from epo_jax.algorithms.epo.targets import estimate, explained_variance
from epo_jax.algorithms.evaluation import judged
from epo_jax.algorithms.observing import count_losses, observe
from epo_jax.algorithms.trainer import Calls, Metrics, State
from epo_jax.data.batch import Batch
from epo_jax.data.rollout import collect
from epo_jax.envs import info
from epo_jax.ops.randomness import generation_key, split_keys
from epo_jax.ops.trees import where
from epo_jax.population.fitness import Finished
from epo_jax.population.pool import gene_spread
from epo_jax.population.protocol import Moment


class EPO(Plan):
    name = "epo"

    @classmethod
    def create(cls, config: Config, devices: int, memory: float) -> Self:
        env = config.make_env()
        config = config.resolved(env)
        envs = sizing.envs_per_gene(config, devices)
        minibatches = sizing.minibatch_count(config, envs)
        checks.check_pool(config)
        # Without the sizes a longer run, or another spelling of them, compiles nothing.
        sizes = {"total_steps": 1, "num_envs": None, "minibatches": None}
        resolved = canonicalize(config, **sizes, **config.conditioned_networks)
        trainer = cls(resolved, env, np.int32(0), devices, (), envs, minibatches)  # type: ignore[arg-type]
        checks.check_plan(trainer, memory)
        generations = generation_count(config.total_steps, trainer.steps_per_generation)
        return trainer.replace(generations=generations)

    def init(self, key: Array, start: Policy | None = None) -> EPOState:
        return first_state(self, key, start)

    def user_calls(self) -> Calls:
        return checks.user_calls(self)

    def env_states(self, state: EPOState) -> Any:
        return state.per_device.rollout.env_state

    def step(self, state: EPOState) -> tuple[EPOState, Metrics]:
        config, population, generation = self.config, self.population, state.generation
        shared, rollout, addons = state.shared, state.per_device.rollout, joined_addons(state)
        keys = split_keys(generation_key(state.key, generation), 3, 4, self.axis)
        relabel_key, evolve_key, end_key, play_key, addon_key, start_key, learn_key = keys
        policy, learner = screening.resume_trial(shared.screen, state.policy, shared.learner)

        # Collect, and add any intrinsic reward.
        player, memory = (policy.agent, policy.params, policy.genome), rollout.memory
        rollout, trajectory = collect(self.env, *player, rollout, play_key, config.rollout_length)
        batch = Batch.of(trajectory, memory)
        evidence, batch = screening.clip_rewards(
            self, shared.screen, state.policy.value_range, batch
        )
        context = self.context(policy, generation)
        addons, batch = self.addons.on_rollout(addons, batch, addon_key, context)
        novelty_key = jax.random.fold_in(addon_key, len(addons))
        evolving, batch = population.on_rollout(shared.population, policy, batch, novelty_key)

        # Score.
        reported = population.reported(policy.genome)
        finished = Finished.of(trajectory, reported, self.axis)
        scores, tally = shared.scores.with_latest(finished), state.per_device.round
        scores, tally, rollout, scored = self.scoring.score(
            scores, tally, rollout, trajectory, start_key
        )
        lost, loss_streak, env_fault = count_losses(self, shared.loss_streak, trajectory)

        # Estimate advantages, and learn.
        batch = population.relabel(policy, batch, config.gae_lambda, relabel_key)
        valuing = self.critic_average.valuing(learner.average_critic, policy)
        batch, replayed = estimate(self, valuing, batch)
        memory = where(rollout.time > 0, rollout.memory | replayed, rollout.memory)
        rollout = rollout.replace(memory=memory)  # the critic's has not kept up with acting
        policy, addons, learner, losses = learn(
            self, policy, addons, learner, batch, learn_key, generation
        )
        policy = observe(self, policy, population.typical(policy.genome, trajectory.observation))

        # Evolve.
        moment = Moment(generation, (generation + 1) / self.generations, scores, scored)
        evolving, policy, lineage = population.evolve(evolving, policy, moment, evolve_key)
        context = self.context(policy, generation)
        policy, addons, learner = end_generation(self, context, addons, learner, lineage, end_key)
        before, learnt = Weights.of(state.policy, shared.learner), Weights.of(policy, learner)
        screen, kept = screening.settle(self, shared.screen, evidence, before, learnt, batch)
        policy, learner = kept.put_in(policy, learner)

        # A norm can overflow where its gradient is sound.
        checked = [x for name, x in losses.items() if not name.startswith("gradient_norm/")]
        numbers = checked, trainable(self, policy, addons), policy.observation_moments
        metrics = losses | {
            **scores.metrics(finished),
            "explained_variance": explained_variance(self, batch),
            "fitness": scores.fitness,
            "gene_spread": gene_spread(policy.genes),
            "evolved": lineage.selected,
            "value_low": policy.value_range.low,
            "value_high": policy.value_range.high,
            "lost_episodes": lost,
            "fault": fault(env_fault, numbers),
        }
        metrics |= info.means(trajectory.info, trajectory.finished & reported, self.axis)
        metrics |= population.metrics(evolving, policy.genome, lineage)
        scores, (addons, per_env) = scores.after_selection(lineage.selected), split_addons(addons)
        shared = Shared(learner, addons, scores, shared.block, screen, loss_streak, evolving)
        per_device = PerDevice(rollout, tally, per_env)
        after = State(state.key, generation + 1, policy, state.record, shared, per_device)
        alike = reported.sum() if self.same_starts else 1
        after, evaluation = judged(self, state, after, finished.returns, alike)
        return after, metrics | evaluation
