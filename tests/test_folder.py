import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import epo_jax
from epo_jax import ConfigError, Evolution, NonFiniteError, load
from epo_jax.store import checkpoints
from epo_jax.store.checkpoints import generations
from epo_jax.store.metrics_log import Extent
from epo_jax.store.tables import read_csv
from tests.helpers import assert_finite, assert_same_bits, tiny, train
from tests.probes import Faulty

CONFIG, FAULTY = tiny(generations=6), Faulty()
EVERY = {"checkpoint_seconds": 0, "callback": lambda row: None}
STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "é [1] $x\\y"
    return folder, train(CONFIG, run_dir=folder, **EVERY)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_holds_the_whole_run(finished):
    folder, result = finished
    assert_same_bits(load(folder), result)
    assert_same_bits(train(CONFIG), result)
    assert generations(folder / "checkpoints") == [4, 5, 6]
    record = json.loads((folder / "config.json").read_text())
    assert record["config"]["actor"]["width"] == 16 and record["versions"]["jax"] == jax.__version__
    table = read_csv(folder / "metrics.csv")
    np.testing.assert_array_equal(np.float32(table["fitness_3"]), result.metrics["fitness"][:, 3])


def test_a_longer_run_extends_it_from_a_relative_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    longer = tiny(generations=9)
    assert_same_bits(train(longer, run_dir="run"), train(longer))
    assert_same_bits(train(longer, run_dir="run"), load("run"))
    assert read_csv(folder / "metrics.csv")["steps"].tolist() == [256 * n for n in range(1, 10)]


def test_it_resumes_on_other_devices(folder):
    result = train(tiny(generations=7), devices=2, run_dir=folder)
    assert result.policy.observation_moments.count == 7 * 256
    assert load(folder).state.per_device.rollout.time.shape == (2, 2, 4)


def test_any_other_change_is_refused_and_overwrites_nothing(folder):
    before = contents(folder)
    changed = tiny(generations=9, gamma=0.9, evolution=Evolution(mutation=2))
    with pytest.raises(
        ConfigError, match=r"evolution.mutation is 1.0 there, not 2.0; gamma is 0.99"
    ):
        train(changed, run_dir=folder)
    with pytest.raises(ConfigError, match=r"key is \[0, 0\] there"):
        train(CONFIG, seed=1, run_dir=folder)
    with pytest.raises(ConfigError, match="total_steps is 1536 there"):
        train(tiny(generations=2), run_dir=folder)
    with pytest.raises(ConfigError, match="init is null there"):
        train(CONFIG, run_dir=folder, init=load(folder).policy)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:9],
        lambda data: data[:-99] + bytes(99),
        lambda data: data[:200] + bytes(9) + data[209:],
    ],
)
def test_a_damaged_checkpoint_falls_back_and_says_so(folder, finished, damage):
    path = folder / "checkpoints" / "6.npz"
    path.write_bytes(damage(path.read_bytes()))
    (folder / "metrics.csv").write_text("steps\n1")
    with pytest.warns(UserWarning, match="6.npz is damaged"):
        assert load(folder).state.generation == 5
    with pytest.warns(UserWarning, match="6.npz is damaged"):
        assert_same_bits(train(CONFIG, run_dir=folder), finished[1])
    assert load(folder).state.generation == 6
    assert (folder / "metrics.csv").read_text() == (finished[0] / "metrics.csv").read_text()


def test_with_every_checkpoint_damaged_nothing_is_overwritten(folder):
    for path in contents(folder / "checkpoints"):
        path.write_bytes(b"")
    before = contents(folder)
    with pytest.warns(UserWarning), pytest.raises(OSError, match="Every checkpoint"):
        train(CONFIG, run_dir=folder)
    assert contents(folder) == before


def test_a_full_disk_or_an_unwritable_folder_is_named(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match=r"Cannot write to .*generation 6 is intact"):
            fill = lambda row: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # noqa: E731
            train(tiny(generations=7), run_dir=folder, callback=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load(folder).state.generation == 6
    assert train(tiny(generations=7), run_dir=folder).state.generation == 7
    with pytest.raises(OSError, match="Cannot write to"):
        train(CONFIG, run_dir=folder / "config.json" / "run")


def test_a_folder_in_use_is_refused(tmp_path):
    def second_run(row):
        with pytest.raises(ConfigError, match="in use"):
            train(CONFIG, run_dir=tmp_path)
        return True

    assert train(CONFIG, run_dir=tmp_path, callback=second_run).state.generation == 1


@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "checkpoints/1"])
def test_other_peoples_files_are_left_alone(tmp_path, name):
    for path in (tmp_path / name, tmp_path / "notes.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match="left as it is"):
        train(CONFIG, run_dir=tmp_path)
    assert contents(tmp_path) == before


def test_ctrl_c_saves_first(tmp_path):
    (tmp_path / "job.log").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        train(
            CONFIG,
            run_dir=tmp_path,
            callback=lambda row: row["steps"] == 512 and signal.raise_signal(signal.SIGINT),
        )
    assert load(tmp_path).state.generation == 2 and (tmp_path / "job.log").read_text() == "mine"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("fault", "source"),
    [
        ({"first_reward": np.inf}, "an observation"),
        ({"first_reward": np.nan}, "an observation"),
        ({"later_reward": np.nan}, "a reward"),
        ({"later_reward": 3e38}, "a reward"),
    ],
)
def test_a_nan_stops_the_run_and_the_last_good_checkpoint_stays(tmp_path, fault, source):
    config = tiny(FAULTY, 9, env_params=fault | {"terminate_at": 40}, optimizer=optax.adam)
    with pytest.raises(NonFiniteError, match=f"Generation 3 .* {source}"):
        train(config, run_dir=tmp_path, **EVERY)
    with pytest.raises(NonFiniteError, match="Generation 3 "):
        train(config)
    with pytest.raises(ConfigError, match=r"Faulty\. Pass one as env"):
        load(tmp_path)
    kept = load(tmp_path, env=FAULTY)
    assert kept.state.generation == 2
    assert_finite((kept.policy.params, kept.policy.observation_moments, kept.state.shared.learner))


def test_diverging_weights_stop_the_run():
    with pytest.raises(NonFiniteError, match=r"Generation 1 .* policy_loss"):
        train(tiny(learning_rate=3e38))


def test_a_setting_that_came_later_takes_its_default(folder):
    record = json.loads((folder / "config.json").read_text())
    del record["config"]["gene_scale"], record["config"]["actor"]["dtype"]
    (folder / "config.json").write_text(json.dumps(record))
    with pytest.raises(ConfigError, match=r"gene_scale is 1\.0 there"):
        train(tiny(generations=7, gene_scale=2), run_dir=folder)
    assert train(tiny(generations=7), run_dir=folder).state.generation == 7


def test_a_mistyped_length_can_be_lowered(tmp_path):
    train(tiny(generations=10**7), run_dir=tmp_path, callback=lambda row: True)
    assert_same_bits(train(CONFIG, run_dir=tmp_path), train(CONFIG))


@pytest.mark.parametrize("source", ["new", "format 1"])
def test_nothing_that_matters_is_hidden(finished, tmp_path, source):
    original = finished[0] if source == "new" else STORED / "format-1"
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert_same_bits(load(copy), load(original))


def test_a_save_that_does_not_read_back_drops_no_checkpoint(folder, monkeypatch):
    monkeypatch.setattr(
        os, "fsync", lambda file: os.fstat(file).st_size > 9999 and os.pwrite(file, b"?????", 5000)
    )
    with pytest.raises(OSError, match="does not read back"):
        train(tiny(generations=7), run_dir=folder)
    assert generations(folder / "checkpoints") == [4, 5, 6]


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="is a URL"):
        train(CONFIG, run_dir=url)
    assert not list(tmp_path.iterdir())


def test_an_exception_in_the_callback_saves_first(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(CONFIG, run_dir=tmp_path, callback=lambda row: 1 // int(row["steps"] - 768))
    assert load(tmp_path).state.generation == 3


def test_another_class_of_add_on_is_refused_before_anything_is_written(tmp_path):
    class Costly(epo_jax.ShrinkAndPerturb):
        def loss(self, *arguments):
            return 0.0

    train(tiny(shrink_and_perturb=epo_jax.ShrinkAndPerturb()), run_dir=tmp_path)
    config = tiny(generations=5, shrink_and_perturb=Costly())
    with pytest.raises(ConfigError, match=r"shrink_and_perturb.class is null there, not .*Costly"):
        train(config, run_dir=tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    del record["code"]  # as in format 1, which does not know the class
    (tmp_path / "config.json").write_text(json.dumps(record))
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match="metrics differ in shrink_and_perturb_loss"):
        train(config, run_dir=tmp_path)
    assert contents(tmp_path) == before


def test_a_file_is_not_written_under_another_formats_name(finished, tmp_path):
    with pytest.raises(ValueError, match=r"jaxexport or \.onnx would work"):
        epo_jax.export(finished[1].policy, tmp_path / "policy.pt")
    with pytest.raises(ValueError, match="gif would work"):
        epo_jax.render(finished[1].policy, jax.random.key(0), tmp_path / "film.mp4")
    assert not list(tmp_path.iterdir())


def aged(folder, rows):
    """Make the run as long as this, and return its metrics."""
    checkpoint = checkpoints.restore(folder / "checkpoints")
    metrics = {name: x.repeat(rows // len(x), axis=0) for name, x in checkpoint.metrics.items()}
    state = checkpoint.state | {"generation": np.array(rows, np.int32)}
    checkpoints.save(
        folder / "checkpoints", checkpoint._replace(state=state, metrics=metrics), Extent()
    )
    return metrics


def test_resuming_a_long_run_takes_a_small_multiple_of_its_metrics(folder):
    rows = 60_000
    metrics = aged(folder, rows)
    tracemalloc.start()
    try:
        assert len(train(tiny(generations=rows + 1), run_dir=folder).metrics["kl"]) == rows + 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * sum(x.nbytes for x in metrics.values())


def test_a_stored_run_opens_whole_and_goes_on(tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    result, expected = load(folder), json.loads((STORED / "format-1.json").read_text())
    observations = np.float32(expected["observations"])
    np.testing.assert_allclose(result.policy.act(observations)[0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(result.policy.value(observations), expected["values"], rtol=1e-4)
    assert result.metrics["steps"].tolist() == [256, 512]
    arguments = [
        "train",
        f"--config={folder / 'config.json'}",
        f"--run-dir={folder}",
        "--total-steps=768",
    ]
    subprocess.run([sys.executable, "-m", "epo_jax", *arguments], check=True)
    assert load(folder).metrics["steps"].tolist() == [256, 512, 768]


@pytest.mark.parametrize("env", ["gymnasium:planted:Env-v0", {"$python": "planted.Env"}])
def test_loading_runs_no_code_from_the_folder(folder, monkeypatch, env):
    (folder / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(folder)
    record = json.loads((folder / "config.json").read_text())
    record["config"]["env"] = env
    (folder / "config.json").write_text(json.dumps(record))
    with pytest.raises(ConfigError):
        load(folder)


def test_a_fresh_process_acts_identically_and_an_export_needs_only_jax(finished, tmp_path):
    folder, result = finished
    epo_jax.export(result.policy, tmp_path / "policy")
    script = """
import sys, jax, numpy as np
observations = np.float32(np.random.default_rng(0).normal(size=(99, 4)))
call = jax.export.deserialize(bytearray(open(sys.argv[2], "rb").read())).call
exported = [call(observations).tolist(), call(observations[:1]).item()]
assert "epo_jax" not in sys.modules
import epo_jax
policy = epo_jax.load(sys.argv[1]).policy
assert exported == [policy.act(observations)[0].tolist(), policy.act(observations[0])[0]]
print(exported[0], policy.value(observations).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, folder, tmp_path / "policy"])
    observations = np.float32(np.random.default_rng(0).normal(size=(99, 4)))
    actions, values = result.policy.act(observations)[0], result.policy.value(observations)
    assert printed.decode().strip() == f"{actions.tolist()} {values.tolist()}" and actions.std() > 0


def test_trackers_get_every_row(tmp_path, offline_wandb):
    result = train(CONFIG, run_dir=tmp_path, track=["tensorboard", "wandb"])
    events = EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("kl")] == result.metrics["steps"].tolist()
    assert [x.step for x in events.Tensors("steps_per_second")] == [*result.metrics["steps"][1:]]
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(
        str(float(kl))[:12].encode() in record.read_bytes() for kl in result.metrics["entropy"]
    )
    with pytest.raises(ConfigError, match="Give a run_dir"):
        train(CONFIG, track=["wandb"])

    # A new run in the same place is another one, and the user's own stays open beside it.
    shutil.rmtree(tmp_path / "checkpoints")
    for name in ("config.json", "metrics.csv"):
        (tmp_path / name).unlink()
    with wandb.init(dir=tmp_path / "home") as theirs:
        train(CONFIG, run_dir=tmp_path, track=["wandb"])
        theirs.log({"still": 1})
    assert len({path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")}) == 2
