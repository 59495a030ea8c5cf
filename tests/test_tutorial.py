"""The tutorial's own code, on fewer steps and seeds."""

import re
import shlex
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

from epo_jax import cli

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
ENVIRONMENT, SCRIPT, COMMANDS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


def smaller(code):
    return re.sub(r"seeds([= ])5", r"seeds\g<1>2", code.replace("50_000", "9_000"))


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "corridor.py").write_text(ENVIRONMENT)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
        yield
    sys.modules.pop("corridor", None)


@pytest.mark.parametrize("language", ["python", "shell"])
def test_it_ends_with_a_table_a_figure_and_a_policy(
    language, modules, tmp_path, monkeypatch, capsys
):
    assert len((ENVIRONMENT + SCRIPT).splitlines()) < 30 and len(COMMANDS.splitlines()) < 8
    monkeypatch.chdir(tmp_path)
    if language == "python":
        exec(smaller(SCRIPT), {})
    else:
        for command in smaller(COMMANDS).splitlines():
            cli.commands._parse(shlex.split(command)[1:])()
    assert re.search(r"learning_rate=0.003 +2 +0\.8\d* \[0\.8", capsys.readouterr().out)
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observation": np.float32([[0], [4], [9]])})[0].tolist() == [1, 1, 1]
