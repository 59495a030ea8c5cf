"""What a release stored opens whole, and goes on."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import stored_runs
from tests.helpers import assert_finite

STORED = Path(__file__).parent / "stored"
HASHES = {
    "format-1": "b4d420f1e6cbcaa9d67e08c223f9b95c3d09d3dcd1c5adfdc3a2f10e3ad75d20",
    "86e6054": "4a439eae1edfd84880776bcc36c222de1f05cbdc177467e884b75dba64ae0292",
}


@pytest.mark.parametrize("release", HASHES)
def test_stored_runs_are_never_edited(release):
    """If this fails, restore the files and mend the reader: users cannot edit theirs."""
    hashed = hashlib.sha256()
    files = [*STORED.glob(f"{release}/**/*"), *STORED.glob(f"{release}.json")]
    for name in sorted(path.relative_to(STORED).as_posix() for path in files if path.is_file()):
        hashed.update(name.encode() + hashlib.sha256((STORED / name).read_bytes()).digest())
    assert hashed.hexdigest() == HASHES[release]


@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_stored_run_answers_as_it_did_and_resumes(name, tmp_path):
    root = shutil.copytree(STORED / "86e6054", tmp_path / "runs")
    recorded = json.loads((root / f"{name}.json").read_text())
    found = stored_runs.answers(name, stored_runs.load(name, root))
    for policy in ("policy", "best_policy"):
        for answer, expected in recorded[policy].items():
            np.testing.assert_allclose(found[policy][answer], expected, rtol=1e-4, atol=1e-5)

    done = stored_runs.GENERATIONS
    resumed = stored_runs.train(name, root, done + 2)
    assert_finite(resumed.policy.params)
    assert (np.diff(resumed.metrics["steps"]) > 0).sum() == done + 1
    reopened = stored_runs.load(name, root)
    jax.tree.map(np.testing.assert_array_equal, reopened.policy.params, resumed.policy.params)
    for metric, expected in recorded["metrics"].items():
        np.testing.assert_array_equal(found["metrics"][metric], expected)
        np.testing.assert_array_equal(reopened.metrics[metric][:done], expected)
