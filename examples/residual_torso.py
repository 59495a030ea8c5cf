"""A network of your own: residual blocks from stock flax layers, for the actor and the critic."""

import flax.linen as nn
import jax

import epo_jax


class Residual(nn.Module):
    width: int = 64
    blocks: int = 2

    @nn.compact
    def __call__(self, x):  # [batch, features], with the genes among them
        x = nn.Dense(self.width)(x)
        for _ in range(self.blocks):
            hidden = nn.relu(nn.Dense(self.width)(nn.LayerNorm()(x)))
            x = x + nn.Dense(self.width, kernel_init=nn.initializers.orthogonal(0.1))(hidden)
        return nn.LayerNorm()(x)


network = epo_jax.Network(torso=Residual())
CONFIG = epo_jax.Config(env="CartPole-v1", actor=network, critic=network, total_steps=200_000)

if __name__ == "__main__":
    policy = epo_jax.train(CONFIG, jax.random.key(0)).policy
    print(f"Greedy return: {epo_jax.evaluate(policy, jax.random.key(1)).mean():.1f}")
