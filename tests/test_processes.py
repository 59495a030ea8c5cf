"""What only other processes can show: kills, signals and several hosts."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import epo_jax
from benchmarks import kills
from epo_jax.store.arrays import digest, to_arrays
from epo_jax.store.checkpoints import generations
from epo_jax.store.tables import read_csv

ROOT = Path(__file__).parents[1]


@pytest.mark.optimized
@pytest.mark.slow
def test_a_killed_run_ends_as_if_left_alone(tmp_path):
    assert kills.survives(tmp_path, kills=2, steps=200_000)


SLOW = """
import sys, time, gymnasium, jax, epo_jax
from epo_jax.store.folder import filelock
from tests.helpers import tiny, train

class Dawdler(gymnasium.Wrapper):
    slow = False

    def step(self, action):
        time.sleep(Dawdler.slow)
        return super().step(action)

def third(row):
    if row["steps"] == 768:
        Dawdler.slow = True
        print("slow", flush=True)

filelock.FileLock = filelock.SoftFileLock  # as on a file system without flock
env = Dawdler(gymnasium.make("CartPole-v1"))
train(tiny(env, 99), run_dir=sys.argv[1], callback=third, track=["wandb"])
"""
ENDLESS = """
import jax, epo_jax
from tests.helpers import tiny
from tests.probes import Faulty
config = tiny(Faulty(), env_params={"max_steps_in_episode": 2**31 - 1})
policy = epo_jax.build(config).init(jax.random.key(0)).policy
epo_jax.evaluate(policy, jax.random.key(0), max_episode_steps=9)
print("slow", flush=True)
epo_jax.evaluate(policy, jax.random.key(0), max_episode_steps=2**31 - 1)
"""
SWEEP = """
import jax
from tests.helpers import tiny, train
def run(generations):
    config = tiny(generations=generations)
    return jax.vmap(lambda seed: train(config, seed).metrics["kl"])(jax.numpy.arange(2))
assert run(6).shape == (2, 6)
print("slow", flush=True)
print(run(10**7))
"""


def interrupted(number, script, *arguments):
    """The exit status of a script that is signalled once it has become slow."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "slow\n"
            time.sleep(0.5)
            process.send_signal(number)
            return process.wait(30)  # left alone it would take many minutes
        finally:
            process.kill()


def test_sigterm_in_a_long_generation_saves_flushes_and_unlocks(tmp_path, offline_wandb):
    assert interrupted(signal.SIGTERM, SLOW, tmp_path) == -signal.SIGTERM
    assert generations(tmp_path / "checkpoints") == [3]
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    entropy = np.float32(read_csv(tmp_path / "metrics.csv")["entropy"][2])
    assert str(float(entropy))[:12].encode() in record.read_bytes()
    assert not (tmp_path / ".epo_jax.lock").exists()


@pytest.mark.parametrize("script", [ENDLESS, SWEEP], ids=["evaluate", "vmap"])
@pytest.mark.slow
def test_ctrl_c_ends_a_long_call(script):
    assert interrupted(signal.SIGINT, script) in (130, -signal.SIGINT)


HOST = """
import json, os, signal, sys, jax
index, address, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import epo_jax
from epo_jax.store.arrays import digest, to_arrays
from tests.helpers import tiny

def run(generations, **options):
    config = tiny(generations=generations, evolution=epo_jax.Evolution(spread=0))
    return epo_jax.train(config, jax.random.key(0), progress=False, **options)

whole = run(12)
run(12, run_dir=folder, callback=lambda row: index == 1 and row["steps"] >= 1024)
resumed = run(12, run_dir=folder)
try:
    run(3, run_dir=folder)
except epo_jax.ConfigError as error:
    refusal = str(error)
digests = [digest(to_arrays(x)) for x in (whole, resumed, resumed.policy, resumed.state.per_device)]
run(2, run_dir=folder + "-own", devices=jax.local_devices())
print(json.dumps([*digests, refusal]), flush=True)
run(10**6, callback=lambda row: index == 1 and os.kill(os.getpid(), signal.SIGTERM))
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_two_hosts_train_save_resume_and_agree(tmp_path):
    address = free_address()
    # The second host is given a folder of its own, as on a pod without a shared disk.
    commands = [
        [sys.executable, "-c", HOST, str(i), address, str(tmp_path / str(i))] for i in (0, 1)
    ]
    hosts = [subprocess.Popen(c, cwd=ROOT, stdout=subprocess.PIPE, text=True) for c in commands]
    try:
        first, second = (json.loads(h.communicate(timeout=240)[0].splitlines()[-1]) for h in hosts)
    finally:
        for host in hosts:
            host.kill()
    for whole, resumed, *_, refusal in (first, second):
        assert whole == resumed and "total_steps is 3072 there" in refusal
    assert [host.returncode for host in hosts] == [-signal.SIGTERM] * 2
    assert [epo_jax.load(tmp_path / f"{i}-own").state.generation for i in (0, 1)] == [2, 2]
    assert first[2] == second[2] and first[3] != second[3]
    assert digest(to_arrays(epo_jax.load(tmp_path / "0").policy)) == first[2]

    # Each has written its own devices' state. Put together, it is the whole run's.
    parts = sorted(path for path in (tmp_path / "1").rglob("*") if path.is_file())
    assert {path.name for path in parts} == {"4.host-1.npz", "12.host-1.npz"}
    for path in parts:
        shutil.copy(path, tmp_path / "0" / "checkpoints")
    loaded = epo_jax.load(tmp_path / "0")
    assert len(np.unique(loaded.state.per_device.rollout.observation[:, 0, 0, 0])) == 4


EARLY = """
import os, signal, sys, jax
jax.distributed.initialize(
    sys.argv[1], 1, 0, coordinator_bind_address=sys.argv[1], cluster_detection_method="deactivate"
)
os.kill(os.getpid(), signal.SIGTERM)
from tests.helpers import tiny, train
train(tiny(generations=10**8))
"""


@pytest.mark.slow
def test_a_sigterm_that_jax_swallowed_before_train_still_stops_it():
    command = [sys.executable, "-c", EARLY, free_address()]
    assert subprocess.run(command, cwd=ROOT, timeout=120).returncode == -signal.SIGTERM
