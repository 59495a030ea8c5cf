"""Calling a run's add-ons in turn, and refusing what they return if it breaks the protocol."""

import difflib
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.addons.protocol import AddOn, AddOnOutput, AddOnState, Context
from epo_jax.agents.protocol import AgentOutput
from epo_jax.data.batch import Batch
from epo_jax.envs import Task
from epo_jax.fingerprints import is_key
from epo_jax.naming import changed_shape, map_named, named_leaves
from epo_jax.ops.collectives import gathered, pooled_mean
from epo_jax.ops.lineage import Lineage
from epo_jax.settings import ConfigError, suggest

States = dict[str, AddOnState]


class AddOns(NamedTuple):
    members: dict[str, AddOn]

    @property
    def views(self) -> int:
        return max((addon.views for addon in self.members.values()), default=1)

    def check(self, env: Task, has_genes: bool) -> None:
        for name, addon in self.members.items():
            _check_hooks(name, addon)
            addon.check(env, has_genes)

    def init(self, name: str, key: Array, context: Context) -> AddOnState:
        state = self.members[name].init(key, context)
        _check_kind(f"{name}.init", state, AddOnState)
        state = jax.tree.map(jnp.asarray, state)
        _check_axes(f"{name}.init's per_env", state.per_env, context.shape)
        for part, x in named_leaves(state.params, "params").items():
            if not jnp.issubdtype(x.dtype, jnp.floating):
                raise ConfigError(
                    f"{name}.init's {part} is {x.dtype}. Floats would have gradients."
                )
        return state

    def on_rollout(
        self, states: States, batch: Batch, key: Array, context: Context
    ) -> tuple[States, Batch]:
        """Also puts their rewards and their `aux` in the batch."""
        states, aux, shape = dict(states), {}, batch.reward.shape
        for name, addon, own_key in self._with_keys(key):
            output = addon.on_rollout(states[name], batch.trajectory, own_key, context)
            _check_kind(f"{name}.on_rollout", output, AddOnOutput)
            _check_axes(f"{name}.on_rollout's aux", output.aux, shape)
            states[name] = _next_state(f"{name}.on_rollout", states[name], output.state, context)
            aux[name] = output.aux
            if output.rewards is not None:
                _check_shape(f"{name}.on_rollout's rewards", output.rewards, shape)
                batch = batch.replace(reward=batch.reward + jnp.asarray(output.rewards, "float32"))
        return states, batch.replace(aux=aux)

    def transform(self, batch: Batch, key: Array, context: Context) -> Batch:
        aux = batch.aux
        for name, addon, own_key in self._with_keys(key):
            before = batch.replace(aux=aux[name])
            batch = addon.transform(before, own_key, context)
            _check_kind(f"{name}.transform", batch, Batch)
            _check_alike(f"{name}.transform", before, batch)
        return batch.replace(aux=aux)

    def losses(
        self, states: States, batch: Batch, outputs: AgentOutput, key: Array, context: Context
    ) -> dict[str, Array]:
        """By the name of each one's metric."""
        losses = {}
        for name, addon, own_key in self._with_keys(key):
            loss = addon.loss(
                states[name], batch.replace(aux=batch.aux[name]), outputs, own_key, context
            )
            if loss is not None:
                _check_shape(f"{name}.loss", loss, ())
                losses[f"{name}_loss"] = jnp.asarray(loss, jnp.float32)
        return losses

    def edit_weights(self, name: str, weights: Any, key: Array, context: Context) -> Any:
        edited = self.members[name].edit_weights(weights, key, context)
        _check_alike(f"{name}.edit_weights", weights, edited)
        return edited

    def on_generation_end(
        self, name: str, state: AddOnState, lineage: Lineage, context: Context
    ) -> AddOnState:
        after = self.members[name].on_generation_end(state, lineage, context)
        return _next_state(f"{name}.on_generation_end", state, after, context)

    def _with_keys(self, key: Array) -> list[tuple[str, AddOn, Array]]:
        members = enumerate(self.members.items())
        return [(name, addon, jax.random.fold_in(key, index)) for index, (name, addon) in members]


def _next_state(hook: str, before: AddOnState, after: AddOnState, context: Context) -> AddOnState:
    """Each device has seen other steps, so what they share is made alike again."""

    def in_same_type(name: str, old: Array, new: Any) -> Array:
        if is_key(old) or jnp.result_type(old, new) == old.dtype:
            return jnp.asarray(new, old.dtype)
        raise ConfigError(f"{hook} makes {name} {jnp.result_type(new)}, but init {old.dtype}.")

    def agreed(old: Array, new: Array) -> Array:
        if new is old or context.axis is None:
            return new
        if jnp.issubdtype(new.dtype, jnp.floating):
            return pooled_mean(new, context.axis)
        return gathered(new[None], context.axis)[0]

    _check_kind(hook, after, AddOnState)
    _check_alike(hook, before, after)
    after = jax.tree.map(in_same_type, map_named(lambda name, _: name, before), before, after)
    return after.replace(
        params=jax.tree.map(agreed, before.params, after.params),
        shared=jax.tree.map(agreed, before.shared, after.shared),
    )


def _check_hooks(name: str, addon: AddOn) -> None:
    hooks = {hook: x for hook, x in vars(AddOn).items() if callable(x) and hook[0] != "_"}
    for hook, usual in hooks.items():
        arguments = list(inspect.signature(usual).parameters)
        try:
            inspect.signature(getattr(addon, hook)).bind(*arguments[1:])
        except TypeError:
            raise ConfigError(f"{name}.{hook} must take ({', '.join(arguments)}).") from None
    # A hook with a slip in its name would never be called.
    unused = [hook for hook, usual in hooks.items() if getattr(type(addon), hook) is usual]
    for method in dir(addon):
        is_new = not hasattr(AddOn, method) and callable(getattr(type(addon), method, None))
        if is_new and method[0] != "_" and difflib.get_close_matches(method, unused, cutoff=0.85):
            raise ConfigError(
                f"{name}.{method} is not a hook. {suggest(method, unused)} For a helper, "
                f"_{method} would work."
            )


def _check_kind(hook: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigError(f"{hook} must give {kind.__name__}, not {type(value).__name__}.")


def _check_shape(what: str, value: Any, shape: tuple[int, ...]) -> None:
    found = jax.tree.map(jnp.shape, value)
    if found != shape:
        raise ConfigError(f"{what} must have the shape {shape}, but has {found}.")


def _check_axes(what: str, tree: Any, axes: tuple[int, ...]) -> None:
    for shape in map(jnp.shape, jax.tree.leaves(tree)):
        if shape[: len(axes)] != axes:
            raise ConfigError(f"{what} must start with the axes {axes}, but has the shape {shape}.")


def _check_alike(hook: str, before: Any, after: Any) -> None:
    if change := changed_shape(before, after):
        raise ConfigError(f"{hook} must keep all shapes, but {change}.")
