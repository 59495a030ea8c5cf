"""The checkpoints' names, sizes and parts."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import epo_jax
from epo_jax import ESConfig, load
from epo_jax.naming import named_leaves
from epo_jax.store import checkpoints, files
from epo_jax.store.metrics_log import Extent
from tests.helpers import assert_same_bits, tiny, train
from tests.test_folder import EVERY, aged
from tests.test_pairs import COVERS, config_with

CONFIG = tiny(generations=6)
KINDS = {
    "epo": config_with(COVERS[0]),
    "options": tiny(options=epo_jax.Options()),
    "es": ESConfig(env="Pendulum-v1", variant="nsra"),
    "sac": epo_jax.SACConfig(env="Catch-bsuite", decoder="variational"),
    "pretrain": epo_jax.PretrainConfig(env="Catch-bsuite"),
}


@pytest.fixture
def run(tmp_path):
    return train(CONFIG, run_dir=tmp_path, **EVERY)


def first_state(config):
    return jax.eval_shape(epo_jax.build(config, devices=jax.devices()[:1]).init, jax.random.key(0))


def our_classes(node):
    if not jax.tree.leaves(node) or jax.tree.leaves(node)[0] is node:
        return set()
    children = jax.tree.leaves(node, is_leaf=lambda x: x is not node)
    found = {type(node)} if type(node).__module__.startswith("epo_jax.") else set()
    return found.union(*map(our_classes, children))


@pytest.mark.parametrize("kind", KINDS)
def test_every_stored_name_is_chosen_and_stays(kind):
    state = first_state(KINDS[kind])
    for cls in our_classes(state):
        fields = [f for f in dataclasses.fields(cls) if f.metadata.get("pytree_node", True)]
        assert all("stored" in field.metadata for field in fields), cls
    # If this fails, add a migration: the names in users' folders cannot be changed.
    pinned = json.loads((Path(__file__).parent / "stored_names.json").read_text())[kind]
    assert {"/".join(name.split("/")[:3]) for name in named_leaves(state)} == set(pinned)


def test_a_save_writes_as_much_in_a_long_run_as_in_a_short_one(run, tmp_path):
    def written(done):
        counts = []
        count = lambda row: counts.append(psutil.Process().io_counters().write_chars)  # noqa: E731
        train(tiny(generations=done + 3), run_dir=tmp_path, checkpoint_seconds=0, callback=count)
        return counts[2] - counts[1]

    short = written(6)
    train(tiny(generations=12), run_dir=tmp_path)
    aged(tmp_path, 60_000)
    assert written(60_000) == pytest.approx(short, rel=0.01)


@pytest.mark.slow
def test_a_checkpoint_may_pass_2_gib(tmp_path):
    large = np.zeros(2**31 + 9, np.uint8)
    large[-1] = 7
    state = {"generation": np.array(1), "device/buffer": large}
    try:
        checkpoints.save(
            tmp_path, checkpoints.Checkpoint(state, {"steps": large[:1]}, 1, ""), Extent()
        )
        found = checkpoints.restore(tmp_path).state["device/buffer"]
    finally:
        shutil.rmtree(tmp_path)
    assert found.shape == large.shape and found[-1] == 7


def test_a_checkpoint_opens_with_numpy_alone(run, tmp_path):
    with np.load(tmp_path / "checkpoints" / "6.npz") as arrays:
        np.testing.assert_array_equal(arrays["state/policy/genes"], run.policy.genes)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(9999))])
def test_a_damaged_log_of_metrics_is_made_again_from_the_text(run, tmp_path, damage):
    damage(tmp_path / "checkpoints" / "metrics.bin")
    with pytest.warns(UserWarning, match="metrics.bin is damaged"):
        assert_same_bits(load(tmp_path), run)
    with pytest.warns(UserWarning, match="metrics.bin is damaged"):
        train(tiny(generations=7), run_dir=tmp_path)
    assert_same_bits(load(tmp_path), train(tiny(generations=7)))


def test_without_any_metrics_the_weights_still_open(run, tmp_path):
    for name in ("checkpoints/metrics.bin", "metrics.csv"):
        (tmp_path / name).unlink()
    with pytest.warns(UserWarning, match="NaN or 0"):
        found = load(tmp_path)
    assert_same_bits(found.policy, run.policy)
    assert np.isnan(found.metrics["kl"][:-1]).all() and found.metrics["steps"][-1] == 6 * 256


def as_if_from_two_hosts(folder, stamp=None):
    """Move half of the last checkpoint's environments to a second host's part."""
    path = folder / "checkpoints" / "6.npz"
    arrays = files.read_npz(path)
    halves = {name: np.split(x, 2, axis=1) for name, x in arrays.items() if "/device/" in name}
    first, second = ({name: pair[host] for name, pair in halves.items()} for host in (0, 1))
    files.write_npz(path, arrays | first | {"hosts": np.array(2)})
    stamp = np.array(stamp) if stamp else arrays["stamp"]
    files.write_npz(path.with_name("6.host-1.npz"), second | {"stamp": stamp})


def test_one_host_goes_on_from_two_and_drops_their_parts_in_time(run, tmp_path):
    as_if_from_two_hosts(tmp_path)
    longer = tiny(generations=9)
    assert_same_bits(train(longer, run_dir=tmp_path, **EVERY), train(longer))
    assert not list(tmp_path.glob("*/*.host-*"))


def test_without_a_hosts_part_all_that_was_learnt_is_kept(run, tmp_path):
    as_if_from_two_hosts(tmp_path, stamp="of another save")
    found = load(tmp_path)
    assert found.state.per_device is None
    assert_same_bits(found.state.shared, run.state.shared)
    with pytest.warns(UserWarning, match="goes on with new episodes"):
        assert train(tiny(generations=7), run_dir=tmp_path).state.shared.learner.updates == 7 * 4
