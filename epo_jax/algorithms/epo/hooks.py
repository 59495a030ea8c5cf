"""The end of a generation for add-ons, which may reach the optimisers and the weights."""

import functools

import jax
from jax import Array

from epo_jax.addons import AddOnState, Context
from epo_jax.addons.group import States
from epo_jax.agents.policy import Policy
from epo_jax.agents.protocol import ParamGroups
from epo_jax.algorithms.epo.averaging import CriticCopy
from epo_jax.algorithms.epo.learning import Learner, optimizer
from epo_jax.algorithms.epo.plan import Plan
from epo_jax.ops.lineage import Lineage


def end_generation(
    plan: Plan, context: Context, addons: States, learner: Learner, lineage: Lineage, key: Array
) -> tuple[Policy, States, Learner]:
    """`key` is the same on all devices."""
    params, addons = context.policy.params, dict(addons)
    for index, (name, addon) in enumerate(plan.addons.members.items()):
        *weight_keys, restart_key = jax.random.split(jax.random.fold_in(key, index), 3)
        addons[name] = plan.addons.on_generation_end(name, addons[name], lineage, context)
        if addon.restarts:
            kept = addons[name], learner
            addons[name], learner = jax.lax.cond(
                lineage.selected,
                functools.partial(_restart, plan, name, context, restart_key),
                lambda *kept: kept,
                *kept,
            )
        params, learner = _edit_weights(plan, name, context, weight_keys, params, learner)
    return context.policy.replace(params=params), addons, learner


def _restart(
    plan: Plan, name: str, context: Context, key: Array, state: AddOnState, learner: Learner
) -> tuple[AddOnState, Learner]:
    state = plan.addons.init(name, key, context).replace(per_env=state.per_env)
    optimizers = dict(learner.optimizer_states)
    if name in optimizers:
        optimizers[name] = optimizer(plan.config, name).init(state.params)
    return state, learner.replace(optimizer_states=optimizers)


def _edit_weights(
    plan: Plan,
    name: str,
    context: Context,
    keys: list[Array],
    params: ParamGroups,
    learner: Learner,
) -> tuple[ParamGroups, Learner]:
    def edit(params: ParamGroups) -> ParamGroups:
        return params | {
            role: plan.addons.edit_weights(name, params[role], key, context)
            for role, key in zip(("actor", "critic"), keys, strict=True)
            if role in params
        }

    def follow(average: CriticCopy) -> CriticCopy:  # from the same key as the critic
        return average.replace(params=edit(average.params))

    average = plan.critic_average.edit(learner.average_critic, follow)
    return edit(params), learner.replace(average_critic=average)
