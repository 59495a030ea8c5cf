"""Playing fixed windows on the device, with a reset wherever an episode ends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from epo_jax.agents.policy import Policy, feedback
from epo_jax.envs import Environment
from epo_jax.networks.memory import RecurrentInput
from epo_jax.ops.linalg import row_sum
from epo_jax.ops.randomness import noise


class Start(NamedTuple):
    """What a reset decides."""

    env_state: Any
    observation: Array  # flattened
    latent: Array | None  # the episode's own gene, where those are sampled
    episode_return: Array  # 0, or NaN if the observation was not finite, which loses the episode


class RolloutState(struct.PyTreeNode):
    """The running environments. Every array starts with the axes [environments, genes]."""

    env_state: Any
    observation: Array
    latent: Array | None
    start_key: Array  # episode n resets from this key folded with n
    episode: Array  # counted since `start_key` was drawn
    episode_return: Array  # so far
    time: Array  # steps so far in this episode
    memory: Array | None = None  # a recurrent actor's state
    previous: Array | None = None  # the last action and reward, if a recurrent layer reads them
    carried: dict[str, Any] | None = None  # what others keep for each slot between windows


class Trajectory(struct.PyTreeNode):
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
    time: Array  # 0 on an episode's first step
    lost: Any  # 1 where an observation that is not finite ends the episode, 2 where a reward does
    latent: Array | None = None
    previous: Array | None = None

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    @property
    def finished(self) -> Array:
        """Where an episode ends with a return that counts."""
        return self.ended & (self.lost == 0)

    def recall(self, state: Array) -> RecurrentInput:
        """What replays this window through a recurrent layer that began it in `state`."""
        assert self.previous is not None
        return RecurrentInput(state, self.previous, self.time == 0)


def start_keys(key: Array, shape: tuple[int, ...], same_starts: bool) -> Array:
    """A key for each slot. With `same_starts`, all genes have the same column of them."""
    envs, genes = shape
    keys = jax.random.key_data(jax.random.split(key, envs if same_starts else envs * genes))
    return jnp.broadcast_to(keys.reshape(envs, -1, keys.shape[-1]), (envs, genes, keys.shape[-1]))


def open_slots(env: Environment, start_key: Array, latent_size: int = 0) -> RolloutState:
    """RolloutState at the start of their first episode."""
    keys = merge_axes(start_key)
    zeros = jnp.zeros(len(keys), jnp.int32)
    start = _reset(env, keys, zeros, zeros == 0, latent_size)
    slots = RolloutState(**start._asdict(), start_key=keys, episode=zeros, time=zeros)
    return split_axis(slots, start_key.shape[:2])


def with_memory(slots: RolloutState, policy: Policy) -> RolloutState:
    """New slots, with the blank memories that `policy` needs."""

    def blank(size: int | None) -> Array | None:
        return jnp.zeros((*slots.time.shape, size), jnp.float32) if size else None

    sizes = policy.memory_sizes
    return slots.replace(
        memory=blank(sizes.get("actor")),
        previous=blank(policy.env.actions.size + 1 if sizes else None),
        carried={"critic": blank(sizes.get("critic"))},
    )


def collect(
    policy: Policy, slots: RolloutState, key: Array, length: int
) -> tuple[RolloutState, Trajectory]:
    """Play `length` steps in every slot, each gene in its own column."""
    env, shape, carried = policy.env, slots.time.shape, slots.carried

    def step(
        carry: tuple[RolloutState, Start, Array], drawn: tuple[Array, Array]
    ) -> tuple[Any, Trajectory]:
        slots, spare, used = carry
        now = split_axis(slots, shape)
        recall = None if now.memory is None else RecurrentInput(now.memory, now.previous)
        acted = policy.given(now.latent).sample(now.observation, drawn[0], recall)
        actions, log_probs, memory = merge_axes(acted)
        env_state, outcome = jax.vmap(env.step)(
            drawn[1], slots.env_state, env.actions.to_env(actions)
        )
        seen = env.observations.features(outcome.observation)
        episode_return = slots.episode_return + outcome.reward
        row = Trajectory(
            observation=slots.observation,
            action=actions,
            log_prob=log_probs,
            reward=outcome.reward,
            next_observation=seen,
            terminated=outcome.terminated,
            truncated=outcome.truncated | ~(is_finite(seen) & jnp.isfinite(episode_return)),
            episode=slots.episode,
            episode_return=episode_return,
            time=slots.time,
            latent=slots.latent,
            previous=slots.previous,
            lost=None,
        )
        going = slots.replace(
            env_state=env_state,
            observation=row.next_observation.astype(slots.observation.dtype),
            episode_return=row.episode_return,
            time=slots.time + 1,
            memory=memory,
        )
        if slots.previous is not None:
            going = going.replace(previous=feedback(env.actions.encode(actions), outcome.reward))
        spare, used = _restock(env, slots, spare, used, row.ended)
        fresh = jax.tree.map(jnp.zeros_like, going).replace(
            **spare._asdict(), start_key=slots.start_key, episode=slots.episode + 1
        )
        return (where(row.ended, fresh, going), spare, used | row.ended), row

    action_key, env_key = jax.random.split(key)
    keys = jax.random.split(env_key, length * slots.time.size).reshape(length, -1)
    slots = merge_axes(slots.replace(carried=None))
    spare = Start(slots.env_state, slots.observation, slots.latent, slots.episode_return)
    start = slots, spare, jnp.ones(slots.time.shape, bool)
    (slots, _, _), window = jax.lax.scan(
        step, start, (policy.noise(action_key, length, shape), keys)
    )
    window = jax.tree.map(lambda x: x.reshape(length, *shape, *x.shape[2:]), _made_finite(window))
    return split_axis(slots, shape).replace(carried=carried), window


def is_finite(features: Array) -> Array:
    """Whether all numbers along the last axis are."""
    if features.dtype == jnp.uint8:
        return jnp.ones(features.shape[:-1], bool)
    return row_sum(features * 0) == 0  # x·0 is 0 unless x is infinite or NaN


def _made_finite(window: Trajectory) -> Trajectory:
    """Mark the steps that lose their episode, and put harmless numbers in their place."""
    bad_start = jnp.isnan(window.episode_return) & jnp.isfinite(window.reward)
    bad_observation = bad_start | ~is_finite(window.next_observation)
    lost = jnp.where(bad_observation, 1, jnp.where(jnp.isfinite(window.episode_return), 0, 2))
    after = window.next_observation
    if after.dtype != jnp.uint8:
        after = where(lost > 0, window.observation, after)
    return window.replace(
        lost=lost.astype(jnp.int8),
        next_observation=after,
        reward=jnp.where(lost > 0, 0.0, window.reward),
        episode_return=jnp.where(lost > 0, 0.0, window.episode_return),
    )


def where(mask: Array, chosen: Any, other: Any) -> Any:
    """Pick between two trees along their leading axes."""

    def pick(a: Array, b: Array) -> Array:
        return jnp.where(mask.reshape(mask.shape + (1,) * (jnp.ndim(a) - mask.ndim)), a, b)

    return jax.tree.map(pick, chosen, other)


def _restock(
    env: Environment, slots: RolloutState, spare: Start, used: Array, ended: Array
) -> tuple[Start, Array]:
    """Make sure that every slot that has `ended` has its next start at hand, not a `used` one."""
    latent_size = 0 if slots.latent is None else slots.latent.shape[-1]

    def reset(needed: Array) -> Start:
        return _reset(env, slots.start_key, slots.episode + needed, needed, latent_size)

    def always() -> tuple[Start, Array]:
        return where(ended, reset(ended), spare), used

    def on_demand() -> tuple[Start, Array]:
        # On a CPU a reset costs more than a step. One for all slots lasts until some slot has
        # ended twice. A loop that runs at most once is a branch that survives `jax.vmap`.
        return jax.lax.while_loop(
            lambda stock: (stock[1] & ended).any(),
            lambda stock: (where(stock[1], reset(stock[1]), stock[0]), jnp.zeros_like(used)),
            (spare, used),
        )

    # An accelerator would have to wait for the branch's condition.
    return always() if env.on_host else jax.lax.platform_dependent(cpu=on_demand, default=always)


@jax.jit(static_argnums=4)
def _reset(
    env: Environment, keys: Array, episodes: Array, needed: Array, latent_size: int
) -> Start:
    def reset(key: Array, episode: Array, needed: Array) -> Start:
        key, latent = jax.random.fold_in(jax.random.wrap_key_data(key), episode), None
        if latent_size:
            key, latent_key = jax.random.split(key)
            latent = noise(jax.random.normal, latent_key, (latent_size,))
        state, observation = env.reset(key, needed)
        features = env.observations.features(observation)
        sound = is_finite(features)
        features = jnp.where(sound, features, 0).astype(features.dtype)
        return Start(state, features, latent, jnp.where(sound, 0, jnp.nan).astype(jnp.float32))

    return jax.vmap(reset)(keys, episodes, needed)


# Environments step along one axis: over two short ones, XLA's CPU backend unrolls the inner loop
# and takes several times as long to compile.


def merge_axes(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def split_axis(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tree)
