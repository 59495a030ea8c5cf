"""Where a generation calls its add-ons, outside the loss."""

import functools

import jax
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.epo.learning import Learner
from epo_jax.algorithms.epo.optimizers import optimizer
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.algorithms.epo.targets import Batch
from epo_jax.data.rollout import RolloutState


def read(
    plan: Plan, policy: Policy, learner: Learner, slots: RolloutState, batch: Batch, key: Array
) -> tuple[Learner, RolloutState, Batch]:
    """Show each add-on the new window, and put their rewards and notes in the batch."""
    addons, carried, notes = {}, dict(slots.carried or {}), {}
    for index, (name, addon) in enumerate(plan.config.addons.items()):
        arguments = policy, batch.steps, jax.random.fold_in(key, index), plan.axis
        reading = addon.read(learner.addons[name], carried[name], *arguments)
        addons[name], carried[name], notes[name] = reading.own, reading.carried, reading.notes
        if reading.bonus is not None:
            batch = batch.replace(reward=batch.rewards + reading.bonus)
    batch = batch.replace(notes=notes)
    return learner.replace(addons=addons), slots.replace(carried=carried), batch


def finish(
    plan: Plan,
    policy: Policy,
    learner: Learner,
    slots: RolloutState,
    evolved: Array,
    generation: Array,
    key: Array,
) -> tuple[Policy, Learner]:
    """End the generation for each add-on. `key` is the same on all devices."""
    params, average = dict(policy.params), learner.average_critic
    addons, states = dict(learner.addons), dict(learner.optimizer_states)

    def restart(name: str, key: Array) -> tuple:
        own, _ = plan.config.addons[name].start(key, policy, slots)
        return own, optimizer(plan.config, name).init(own.params)

    for index, (name, addon) in enumerate(plan.config.addons.items()):
        actor_key, critic_key, own_key = jax.random.split(jax.random.fold_in(key, index), 3)
        addons[name] = addon.finish(addons[name], policy)
        if addon.restarts:
            fresh = functools.partial(restart, name, own_key)
            kept = functools.partial(tuple, (addons[name], states[name]))
            addons[name], states[name] = jax.lax.cond(evolved, fresh, kept)
        params["actor"] = addon.disturb(params["actor"], generation, actor_key)
        params["critic"] = addon.disturb(params["critic"], generation, critic_key)
        if average is not None:  # with the same key, so that it follows the critic
            critic = addon.disturb(average[0]["critic"], generation, critic_key)
            average = average[0] | {"critic": critic}, average[1]
    learner = learner.replace(addons=addons, optimizer_states=states, average_critic=average)
    return policy.replace(params=params), learner
