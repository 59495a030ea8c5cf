"""What only other processes can show: kills, signals and several hosts."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import epo_jax
from benchmarks import kills
from epo_jax.run.checkpoints import digest, generations, to_arrays
from epo_jax.run.tables import read_csv

ROOT = Path(__file__).parents[1]


def test_a_killed_run_ends_as_if_left_alone(tmp_path):
    assert kills.survives(tmp_path, kills=2, steps=500_000)


def test_sigterm_saves_all_that_was_logged(tmp_path):
    process = kills.start(tmp_path, 10**9, seconds=1000)
    try:
        metrics = tmp_path / "metrics.csv"
        kills.wait_until(process, lambda: metrics.exists() and metrics.stat().st_size)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    finally:
        process.kill()
    assert generations(tmp_path / "checkpoints") == [len(read_csv(metrics)["steps"])]


HOST = """
import json, sys, jax
index, address, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import epo_jax
from epo_jax.run.checkpoints import digest, to_arrays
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
digests = [digest(to_arrays(x)) for x in (whole, resumed, resumed.policy, resumed.state.slots)]
print(json.dumps([*digests, refusal]))
"""


def test_two_hosts_train_save_resume_and_agree(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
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
    assert first[2] == second[2] and first[3] != second[3]
    assert not (tmp_path / "1").exists()
    loaded = epo_jax.load(tmp_path / "0")
    assert digest(to_arrays(loaded.policy)) == first[2]
    assert len(np.unique(loaded.state.slots.observation[:, 0, 0, 0])) == 4
