"""Train on every gymnax environment for a few generations, and check that all stays finite."""

import sys

import gymnax
import jax
import numpy as np

import epo_jax


def trains(name: str) -> bool:
    config = epo_jax.Config(env=name, total_steps=16_384)
    result = epo_jax.train(config, jax.random.key(0), progress=False)
    returns = epo_jax.evaluate(result.policy, jax.random.key(1), episodes=4)
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves((result.policy.params, returns)))
    print(f"{name:26} {'ok' if finite else 'NOT FINITE'}", flush=True)
    return finite


if __name__ == "__main__":
    names = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]  # downloads
    failed = [name for name in names if not trains(name)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
