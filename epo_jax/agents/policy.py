"""A trained agent: the networks with their weights, genes and statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from epo_jax.envs import Environment
from epo_jax.networks import Actor, Critic
from epo_jax.networks.encoders import Encoder
from epo_jax.networks.heads import NetworkOutput
from epo_jax.networks.memory import RecurrentInput, state_size
from epo_jax.ops.statistics import RunningMoments
from epo_jax.ops.values import ValueRange
from epo_jax.settings import is_tracer

Memory = dict[str, Array] | None
"""The state of each recurrent network, under "actor" and "critic", and the last "action"."""


class Policy(struct.PyTreeNode):
    """Everything needed to act, as a pytree. Training acts and learns through it too."""

    params: dict[str, Any]  # by part: "actor", "critic" and the encoders
    genes: Array | None  # [genes, gene size], or None for a population of one
    fittest: Array  # the gene that acts by default, which is the master if there is one
    observation_moments: RunningMoments | None
    observation_clip: Array
    value_range: ValueRange
    temperature: Array
    env: Environment
    actor: Actor = struct.field(pytree_node=False)
    critic: Critic | None = struct.field(pytree_node=False)
    share_encoder: bool = struct.field(pytree_node=False, default=True)
    sampled_latents: bool = struct.field(pytree_node=False, default=False)

    @property
    def num_genes(self) -> int:
        return 1 if self.genes is None else self.genes.shape[-2]

    def act(
        self,
        obs: Any,
        memory: Memory = None,
        key: Array | None = None,
        gene: Any = None,
        reward: Any = None,
    ) -> tuple[Any, Memory]:
        """The action, in the environment's units, and the memory to pass to the next call.

        `obs` is one raw observation or a batch. Without `key` the action is greedy. `gene` is an
        index or a vector of your own, or one for each observation; the default is the master if
        there is one, else the fittest. A recurrent policy starts an episode from
        `memory=None`, and after that needs the last step's `reward` too.
        """
        gene, reward = self.check_gene(gene), self._read(reward, memory)
        action, memory = _act(self, self._arrays(obs), memory, key, gene, reward)
        return self.env.typed(action), memory

    def value(self, obs: Any, memory: Memory = None, gene: Any = None, reward: Any = None) -> Array:
        """The critic's estimate of the discounted return, in reward units."""
        if self.critic is None:
            raise ValueError("This policy was found by evolution strategies, and has no critic.")
        gene, reward = self.check_gene(gene), self._read(reward, memory)
        return _value(self, self._arrays(obs), memory, gene, reward)

    def encoder_only(self) -> "Policy":
        """What to give `train` as `init`, for a run that starts from these convolutions alone."""
        encoders = {name: self.params[name] for name in self.encoders.values()}
        if not encoders:
            raise ValueError("This policy has no encoder. Network(encoder='conv') makes one.")
        return self.replace(params=encoders)

    def check_gene(self, gene: Any) -> Any:
        """Refuse an index that JAX would silently clamp, and a policy that is really several."""
        if self.fittest.ndim:
            raise ValueError(
                f"This is a batch of policies, of shape {self.fittest.shape}. Call it under "
                "jax.vmap, or pick one with jax.tree.map(lambda x: x[0], policy)."
            )
        if gene is None or is_tracer(gene):
            return gene
        gene = np.asarray(gene)
        size = None if self.genes is None else self.genes.shape[-1]
        if gene.dtype.kind == "f" and gene.shape[-1:] == (size,):
            return gene
        if gene.dtype.kind not in "iu" or np.any((gene < 0) | (gene >= self.num_genes)):
            vector = f", or a vector of {size} floats" if size else ""
            raise ValueError(
                f"gene={gene} must be an index from 0 to {self.num_genes - 1}{vector}."
            )
        return gene

    # The rest is for the trainer. `features` are flattened observations, [..., genes, features].

    @property
    def networks(self) -> dict[str, Any]:
        return {"actor": self.actor} | ({"critic": self.critic} if self.critic else {})

    @property
    def memory_sizes(self) -> dict[str, int]:
        """The length of each recurrent network's state."""
        sizes = {role: state_size(module.network) for role, module in self.networks.items()}
        return {role: size for role, size in sizes.items() if size}

    @property
    def encoders(self) -> dict[str, str]:
        """For each network that has an encoder, its name in `params`."""
        roles = [role for role, module in self.networks.items() if module.network.encoder]
        second = "encoder" if self.share_encoder else "critic_encoder"
        return dict(zip(roles, ["encoder", second], strict=False))

    def encoder(self, role: str) -> Encoder:
        image = self.env.observations.image
        assert image is not None
        return Encoder(image, self.networks[role].network.dtype)

    def run(
        self,
        features: Array,
        recalls: dict[str, RecurrentInput] | None = None,
        only: str | None = None,
    ) -> dict[str, NetworkOutput]:
        """A pass through both networks, or `only` one. A shared encoder runs once."""
        inputs: dict[str | None, Array] = {None: self.normalize(features)}
        # Temperature 0 acts greedily, and has no density: its actions are scored at 1.
        last = {"actor": [jnp.where(self.temperature > 0, self.temperature, 1.0)], "critic": []}
        passes = {}
        for role in [only] if only else self.networks:
            name = self.encoders.get(role)
            if name is not None and name not in inputs:
                encoded: Any = self.encoder(role).apply({"params": self.params[name]}, inputs[None])
                inputs[name] = encoded
            arguments = inputs[name], self.genes, (recalls or {}).get(role), *last[role]
            variables = {"params": self.params[role]}
            passes[role] = self.networks[role].apply(variables, *arguments, method="run")
        return passes

    def noise(self, key: Array, count: int, batch: tuple[int, ...]) -> Array:
        return self.actor.noise(key, count, batch)

    def sample(
        self, features: Array, noise: Array, recall: RecurrentInput | None
    ) -> tuple[Array, ...]:
        """Actions before scaling to the bounds, their log-probabilities, and the actor's state."""
        actor = self.run(features, recall and {"actor": recall}, only="actor")["actor"]
        actions = self.choose(actor.output, noise)
        return actions, actor.output.log_prob(actions), actor.states  # type: ignore[return-value]

    def choose(self, distribution: Any, noise: Array) -> Array:
        return jnp.where(
            self.temperature > 0, distribution.from_noise(noise), distribution.greedy()
        )

    def values(
        self, features: Array, recall: RecurrentInput | None = None
    ) -> tuple[Array, Array | None]:
        """Values in reward units, and the critic's states."""
        critic = self.run(features, recall and {"critic": recall}, only="critic")["critic"]
        return self.value_range.decode(critic.output), critic.states

    def normalize(self, features: Array) -> Array:
        features = features.astype(jnp.float32)
        if self.encoders:  # a statistic for each pixel would make the same shape differ by place
            return features / self.env.observations.parts[0].scale
        if self.observation_moments is None:
            return features
        limit = self.observation_clip
        return jnp.clip(self.observation_moments.normalize(features), -limit, limit)

    def select(self, indices: Array) -> "Policy":
        """The policy with these of its genes, which may repeat."""
        if self.genes is None:
            return self
        actor = self.params["actor"]
        if self.actor.own_noise:
            actor = actor | {"log_deviation": jnp.asarray(actor["log_deviation"])[indices]}
        return self.replace(
            genes=jnp.asarray(self.genes)[indices], params=self.params | {"actor": actor}
        )

    def given(self, latents: Array | None) -> "Policy":
        """The policy with a sampled latent for each observation, if the run has those."""
        return self if latents is None else self.replace(genes=latents)

    def _arrays(self, obs: Any) -> list[Any]:
        arrays = self.env.observations.arrays(obs)
        return [jnp.asarray(x) if isinstance(x, list | tuple) else x for x in arrays]

    def _read(self, reward: Any, memory: Memory) -> Any:
        if not self.memory_sizes:
            return None
        if reward is None and memory is not None:
            raise ValueError(
                "A recurrent policy reads the last step's reward. With a memory, pass reward= too."
            )
        return jnp.asarray(0.0 if reward is None else reward, jnp.float32)


def feedback(action: Array, reward: Array) -> Array:
    """A step's encoded action and its reward, as a recurrent layer reads them at the next."""
    squashed = jnp.sign(reward) * jnp.log1p(jnp.abs(reward))  # rewards come in any size
    return jnp.concatenate([action, squashed[..., None]], axis=-1)


def _run_batch(
    policy: Policy, arrays: list[Array], memory: Memory, gene: Any, reward: Any, only: str | None
) -> tuple[dict[str, NetworkOutput], tuple[int, ...]]:
    """Passes whose arrays start with [rows, genes], and the shape that the caller's batch has."""
    features = policy.env.observations.flatten(arrays)
    gene = policy.fittest if gene is None else gene
    vectors = gene if jnp.issubdtype(gene.dtype, jnp.floating) else None
    if vectors is not None:
        gene = jnp.broadcast_to(policy.fittest, gene.shape[:-1])
    batch = jnp.broadcast_shapes(features.shape[:-1], gene.shape)
    gene = jnp.broadcast_to(gene, batch if gene.ndim else ())

    def rows(x: Array) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[-1:]).reshape(-1, gene.size, x.shape[-1])

    policy = policy.select(gene.ravel())
    if vectors is not None:
        policy = policy.given(rows(vectors)[0].astype(jnp.float32))
    recalls = {}
    for role, size in policy.memory_sizes.items():
        held = memory or {role: jnp.zeros(size), "action": jnp.zeros(policy.env.actions.size)}
        previous = feedback(rows(held["action"]), rows(reward[..., None])[..., 0])
        recalls[role] = RecurrentInput(
            rows(held[role]).astype(jnp.float32), previous.astype(jnp.float32)
        )
    return policy.run(rows(features), recalls, only), batch


@jax.jit
def _act(
    policy: Policy, arrays: list[Array], memory: Memory, key: Array | None, gene: Any, reward: Any
) -> tuple[Any, Memory]:
    if key is None:
        policy = policy.replace(temperature=1.0)
    only = None if "critic" in policy.memory_sizes else "actor"
    passes, batch = _run_batch(policy, arrays, memory, gene, reward, only)
    distribution = passes["actor"].output
    if key is None:
        actions = distribution.greedy()
    else:
        actions = policy.choose(distribution, distribution.noise(key, 1, distribution.shape)[0])
    actions = actions.reshape(batch + actions.shape[2:])
    if policy.memory_sizes:
        states: Any = {role: passes[role].states for role in policy.memory_sizes}
        memory = {role: x.reshape(batch + x.shape[2:]) for role, x in states.items()}
        memory["action"] = policy.env.actions.encode(actions)
    return policy.env.actions.to_env(actions), memory


@jax.jit
def _value(policy: Policy, arrays: list[Array], memory: Memory, gene: Any, reward: Any) -> Array:
    passes, batch = _run_batch(policy, arrays, memory, gene, reward, "critic")
    return policy.value_range.decode(passes["critic"].output).reshape(batch)
