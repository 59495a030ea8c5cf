import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import pytest
from PIL import Image

import epo_jax
from epo_jax import ESConfig, Evolution, Master, cli
from epo_jax.algorithms import TRAINERS
from epo_jax.cli import commands, flags
from epo_jax.store.stored_config import to_json

ROOT = Path(__file__).parents[1]
SMALL = ["--total-steps", "1e3", "--actor.width", "8", "--critic.width", "8", "--num-envs", "32"]


@pytest.fixture
def config_of(monkeypatch):
    """The config that `epo-jax train` would run."""

    def stop(config, *_, **__):
        raise StopIteration(config)

    def parse(*arguments):
        with pytest.raises(StopIteration) as stopped:
            commands._parse(["train", *map(str, arguments)])()
        return stopped.value.value

    monkeypatch.setattr(epo_jax, "train", stop)
    return parse


def test_flags_change_the_preset(config_of):
    preset = epo_jax.preset("Pendulum-v1")
    assert config_of("Pendulum-v1") == preset
    master = dataclasses.replace(preset.master or Master(), weight=0.5)
    found = config_of(
        "Pendulum-v1", "--total-steps", "1e6", "--master.weight", ".5", "--evolution", "off",
        "--value-range", "-900", "0", "--unit-genes", "--max-grad-norm", "None",
        "--env-params", '{"g": 3}', "--augment.kinds", "flip", "--same-starts", "false",
    )  # fmt: skip
    assert found == dataclasses.replace(
        preset, total_steps=10**6, master=master,
        evolution=None, value_range=(-900, 0), unit_genes=True, max_grad_norm=None,
        env_params={"g": 3}, augment=epo_jax.Augment(kinds=("flip",)), same_starts=False,
    )  # fmt: skip
    assert config_of("--actor.width", "32,16,8", "Acrobot-v1").actor.widths == (32, 16, 8)
    assert config_of("Acrobot-v1", "--variant", "ns") == ESConfig(env="Acrobot-v1", variant="ns")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_save_it(config_of, tmp_path, encoding):
    path = tmp_path / "mes réglages.json"
    text = '{\r\n "env": "Catch-bsuite", "total_steps": 1e6,\r\n'
    text += ' "evolution": {"every": 3.0}, "gamma": 1}\r\n'
    path.write_bytes(text.encode(encoding))
    expected = {"total_steps": 10**6, "evolution": Evolution(every=3), "gamma": 0.5}
    assert config_of("--config", path, "--gamma", 0.5) == epo_jax.Config(
        env="Catch-bsuite", **expected
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            "# mine\r\nenv: Catch-bsuite\r\nlearning_rate: 1e-3\r\nactor: {width: [8, 4]}\r\n",
        ),
        ("a.TOML", 'env = "Catch-bsuite"\r\nlearning_rate = 1e-3\r\n[actor]\r\nwidth = [8, 4]\r\n'),
    ],
)
def test_yaml_and_toml_as_people_save_them(config_of, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    expected = {
        "env": "Catch-bsuite",
        "learning_rate": 1e-3,
        "actor": epo_jax.Network(width=(8, 4)),
    }
    assert config_of("--config", tmp_path / name) == epo_jax.Config(**expected)
    assert config_of("--config", tmp_path / name, "--algorithm", "sac") == epo_jax.SACConfig(
        **expected
    )
    (tmp_path / name).write_text(text + text)
    with pytest.raises(epo_jax.ConfigError, match="is not valid"):
        config_of("--config", tmp_path / name)


def test_a_sweep_flag_lists_values():
    found = flags.swept(("actor.width=[8,4],16", "max-grad-norm=none, 1e-1", "env=brax:ant"))
    assert found == {"actor.width": [[8, 4], 16], "max_grad_norm": [None, 0.1], "env": ["brax:ant"]}


def test_a_stored_config_reads_back(config_of, tmp_path):
    kwargs = {"size": 5, "action_mapping_key": jax.random.key(3)}
    config = dataclasses.replace(
        epo_jax.preset("DeepSea-bsuite", "paper"), env_kwargs=kwargs, value_range=(0, 1)
    )
    (tmp_path / "config.json").write_text(
        json.dumps({"epo_jax_format": 1, "algorithm": "epo", "config": to_json(config)})
    )
    assert config_of("--config", tmp_path / "config.json") == config


@pytest.mark.parametrize(
    ("arguments", "file", "message"),
    [
        (["train", "Cartpole"], None, "Did you mean 'CartPole-v1'"),
        (["train", "CartPole-v1", "--totl-steps", "3"], None, "Did you mean '--total-steps'"),
        (["train", "CartPole-v1", "--actor.width", "wide"], None, "actor.width='wide' must be"),
        (["train", "CartPole-v1", "--sigma", "1"], None, "'sigma' is not a setting"),
        (
            ["train", "CartPole-v1", "--config"],
            '{"actor": {"widht": 3}}',
            "'actor.widht' .* 'width'",
        ),
        (["train", "CartPole-v1", "--config"], '{"gamma": 1,\n"clip" 2}', "line 2"),
        (["train", "CartPole-v1", "--config"], '{"gamma": 1, "gamma": 0}', "given twice"),
        (["train", "CartPole-v1", "--config", "absent.json"], None, "absent.json"),
        (["train"], None, "needs an environment"),
        (["evaluate", "nowhere"], None, "holds no run"),
        (["plot", "nowhere"], None, "holds no metrics"),
        (["tran"], None, "Did you mean 'train'"),
    ],
)
def test_errors_are_a_line_or_two(arguments, file, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # no cache in this process
    if file:
        (tmp_path / "file.json").write_text(file)
    with pytest.raises(SystemExit, match=message) as stop:
        cli.main([*arguments, *["file.json"] * bool(file)])
    assert len(stop.value.code.splitlines()) <= 2 and not (tmp_path / "runs").exists()


def test_a_value_of_the_wrong_type_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        commands._parse(["train", "CartPole-v1", "--seed", "x"])
    assert "--seed" in capsys.readouterr().err


def test_every_setting_has_help_and_is_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        commands._parse(["train", "--help"])
    shown, manual = capsys.readouterr().out, (ROOT / "docs" / "settings.md").read_text()
    assert "--evolution.power-law.exponent" in shown and "The discount." in shown
    for cls in TRAINERS:
        for setting in flags.settings_of(cls):
            assert setting.help in manual.replace("\\|", "|"), setting.path


def test_the_commands_work_on_several_seeds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for arguments in (
        ["train", "Pendulum-v1", *SMALL, "--seed", "3", "--seeds", "2", "--run-dir", "_é $x$"],
        ["evaluate", "_é $x$", "--best"],
        ["plot", "_é $x$", "_é $x$/seed-4", "--out", "plot.svg"],
        ["render", "_é $x$/seed-3", "--frames", "9"],
        ["export", "_é $x$/seed-3"],
        ["envs"],
    ):
        commands._parse(arguments)()
    printed = capsys.readouterr().out
    assert printed.count("seed-4: greedy return -") == 2 and "\nAcrobot-v1\n" in printed
    assert "_é $x$ (2 seeds)" in (tmp_path / "plot.svg").read_text()
    assert Image.open("_é $x$/seed-3/policy.gif").n_frames in range(5, 10)  # like frames merge
    exported = jax.export.deserialize(
        bytearray(Path("_é $x$/seed-3/policy.jaxexport").read_bytes())
    )
    assert exported.platforms == ("cpu", "cuda", "tpu")


OWN_MODULE = """
import gymnasium, numpy as np
from examples.corridor import Corridor

gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=7)

class Filmed(Corridor):
    def __init__(self, side):
        self.side = side

    def render(self, state):
        return np.full((self.side, self.side, 3), 9 * state, np.uint8)
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x])
    (tmp_path / "mine.py").write_text(OWN_MODULE)
    yield
    sys.modules.pop("mine", None)
    gymnasium.registry.pop("Mine-v0", None)


def test_the_commands_work_on_a_class_of_the_user_s(own_module, capsys):
    train = ["train", "mine:Filmed", "--env-kwargs", '{"side": 5}', "--run-dir", "run", *SMALL]
    train += ["--num-genes", "1", "--muon", "off"]
    for arguments in (
        train,
        [*train, "--total-steps", "5e3"],
        ["evaluate", "run"],
        ["render", "run"],
    ):
        commands._parse(arguments)()
    assert capsys.readouterr().out.count("greedy return") == 3
    assert epo_jax.load("run").metrics["steps"].tolist() == [2048, 4096]
    assert Image.open("run/policy.gif").height == 5 + 22  # under its caption


def test_a_module_can_register_a_gymnasium_id(own_module):
    assert epo_jax.Config(env="gymnasium:mine:Mine-v0").make_env().time_limit == 7


@pytest.mark.parametrize(
    "env", ["pathlib:Path.cwd", "numpy:eye", "run.code:Env", "gymnasium:run.code:X-v0"]
)
def test_a_folder_cannot_choose_code_to_run(env, own_module):
    shutil.copytree(ROOT / "tests/stored/86e6054/one-gene", "run")
    Path("run/code.py").write_text("raise SystemExit('imported')")
    stored = json.loads(Path("run/config.json").read_text())
    stored["config"]["env"] = env
    Path("run/config.json").write_text(json.dumps(stored))
    for arguments in (["evaluate", "run"], ["train", "--config", "run/config.json"]):
        with pytest.raises(epo_jax.ConfigError, match="may not run by itself"):
            commands._parse(arguments)()


def test_the_wheel_holds_the_whole_package(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path, ROOT], check=True)
    files = [
        {p.relative_to(root) for p in root.glob("epo_jax/**/*.py")} for root in (tmp_path, ROOT)
    ]
    assert files[0] == files[1] and (tmp_path / "bin" / "epo-jax").exists()
