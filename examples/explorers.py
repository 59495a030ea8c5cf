"""Genes that explore once returns are flat, on a task whose trap is to stand still."""

import jax

import epo_jax

NETWORK = epo_jax.Network(layer_norm=True, activation="silu")
CONFIG = epo_jax.Config(
    env="MountainCarContinuous-v0",
    actor=NETWORK,
    critic=NETWORK,
    muon=True,
    learning_rate=5e-3,
    schedule="linear",
    minibatches=4,
    stagger_episodes=True,
    traits=epo_jax.Traits(),
    master=epo_jax.Master(followers=0, entropy_weight=0),
)

if __name__ == "__main__":
    result = epo_jax.train(CONFIG, jax.random.key(0), run_dir="runs/explorers")
    print(f"Greedy return: {epo_jax.evaluate(result.policy, jax.random.key(1)).mean():.0f}")
    epo_jax.plot("runs/explorers", "runs/explorers/plot.png")
