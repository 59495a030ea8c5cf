"""Playing on the device: fixed windows for learning, and whole episodes for evaluation."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.envs import Environment
from epo_jax.policy import Policy


class Slots(struct.PyTreeNode):
    """The running environments. Every array starts with the axes [environments, genes]."""

    env_state: Any
    observation: Array  # flattened
    memory: Any  # the policy's: empty for a feed-forward network
    episode: Array  # counted since `start_key` was drawn
    episode_return: Array  # so far
    start_key: Array  # episode n resets from this key folded with n


class Window(struct.PyTreeNode):
    """A stretch of play. Every array starts with the axes [time, environments, genes]."""

    observation: Array
    action: Array
    log_prob: Array
    reward: Array
    next_observation: Array  # before any reset
    terminated: Array
    truncated: Array
    episode: Array
    episode_return: Array  # up to and with this step

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated


def start_keys(key: Array, shape: tuple[int, ...], same_starts: bool) -> Array:
    """A key for each slot. With `same_starts`, all genes have the same column of them."""
    envs, genes = shape
    keys = jax.random.key_data(jax.random.split(key, envs if same_starts else envs * genes))
    return jnp.broadcast_to(keys.reshape(envs, -1, keys.shape[-1]), (envs, genes, keys.shape[-1]))


def open_slots(env: Environment, start_key: Array) -> Slots:
    """Slots at the start of their first episode."""
    first = jnp.zeros((), jnp.int32)
    slots = jax.vmap(lambda key: _fresh_slot(env, key, first))(_merge(start_key))
    return _split(slots, start_key.shape[:2])


def collect(policy: Policy, slots: Slots, key: Array, length: int) -> tuple[Slots, Window]:
    """Play `length` steps in every slot, each gene in its own column, resetting as episodes end."""
    env, shape = policy.env, slots.episode.shape

    def step_slot(slot: Slots, action: Array, log_prob: Array, key: Array) -> tuple[Slots, Window]:
        env_state, outcome = env.step(key, slot.env_state, env.actions.to_env(action))
        step = Window(
            observation=slot.observation,
            action=action,
            log_prob=log_prob,
            reward=outcome.reward,
            next_observation=env.observations.features(outcome.observation),
            terminated=outcome.terminated,
            truncated=outcome.truncated,
            episode=slot.episode,
            episode_return=slot.episode_return + outcome.reward,
        )
        going = slot.replace(
            env_state=env_state,
            observation=step.next_observation,
            episode_return=step.episode_return,
        )
        fresh = _fresh_slot(env, slot.start_key, slot.episode + 1)
        return jax.tree.map(lambda a, b: jnp.where(step.ended, a, b), fresh, going), step

    def step_all(slots: Slots, keys: Array) -> tuple[Slots, Window]:
        actions, log_probs = _merge(policy.sample(_split(slots.observation, shape), keys[0]))
        slots, step = jax.vmap(step_slot)(slots, actions, log_probs, keys[1:])
        return slots, _split(step, shape)

    keys = jax.random.split(key, length * (1 + slots.episode.size)).reshape(length, -1)
    slots, window = jax.lax.scan(step_all, _merge(slots), keys)
    return _split(slots, shape), window


def play_episodes(policy: Policy, key: Array, episodes: int, gene: Array | None = None) -> Array:
    """The undiscounted returns of whole greedy episodes, played side by side."""
    env = policy.env

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        key, states, observations, memory, returns, playing = carry
        key, step_key = jax.random.split(key)
        actions, memory = policy.act(observations, memory, gene=gene)
        states, outcome = jax.vmap(env.step)(jax.random.split(step_key, episodes), states, actions)
        returns += jnp.where(playing, outcome.reward, 0.0)
        playing &= ~(outcome.terminated | outcome.truncated)
        return key, states, outcome.observation, memory, returns, playing

    key, reset_key = jax.random.split(key)
    states, observations = jax.vmap(env.reset)(jax.random.split(reset_key, episodes))
    returns, playing = jnp.zeros(episodes, jnp.float32), jnp.ones(episodes, bool)
    start = key, states, observations, None, returns, playing
    return jax.lax.while_loop(lambda carry: carry[-1].any(), step, start)[-2]


def _fresh_slot(env: Environment, start_key: Array, episode: Array) -> Slots:
    state, observation = env.reset(jax.random.fold_in(jax.random.wrap_key_data(start_key), episode))
    features = env.observations.features(observation)
    return Slots(state, features, None, episode, jnp.zeros((), jnp.float32), start_key)


# Environments step along one axis: over two short ones, XLA's CPU backend unrolls the inner loop
# and takes several times as long to compile.


def _merge(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def _split(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tree)
