"""Which run a folder holds, and whether a call to `train` asks for the same one."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from epo_jax.agents.policy import Policy
from epo_jax.algorithms import TRAINERS, config_class
from epo_jax.algorithms.common import AgentSettings
from epo_jax.settings import Settings, group_of, hints
from epo_jax.store.arrays import digest, to_arrays
from epo_jax.store.stored_config import differences, is_code, to_json

Identity = dict[str, Any]
"""What `config.json` holds."""
Fingerprints = dict[str, dict[str, Any]]
"""For each piece of the user's code, any of its "settings", "program", "tools" and "outputs"."""

BEFORE_IT_CAME: dict[str, Any] = {"one_hot_all": False}
"""What older runs behaved by, for each setting that came later with another default."""

_LENGTHS = ("total_steps", "generations")


def identify(config: AgentSettings, key: Array, init: Policy | None) -> Identity:
    """All that decides a run, but for what its code computes."""
    return {
        "algorithm": TRAINERS[type(config)].name,
        "key": jax.random.key_data(key).tolist(),
        "init": init and digest(to_arrays(init)),
        "config": to_json(config),
    }


def inherited(stored: Identity) -> dict[str, Any]:
    """The settings that a stored run is too old to have, where they differ from the defaults."""
    return {name: value for name, value in BEFORE_IT_CAME.items() if name not in stored["config"]}


def as_stored(config: AgentSettings, stored: Identity) -> AgentSettings:
    """The config for going on with an older run, which a new default must not change."""
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    changes = {
        name: value
        for name, value in inherited(stored).items()
        if name in defaults and getattr(config, name) == defaults[name]
    }
    return dataclasses.replace(config, **changes)


def conflicts(stored: Identity, asked: Identity) -> Iterator[str]:
    """Words for each way in which the stored run is not the one asked for."""
    if stored["algorithm"] != asked["algorithm"]:
        yield f"algorithm is {stored['algorithm']} there, not {asked['algorithm']}"
        return
    cls = config_class(asked["algorithm"])
    theirs = {name: stored[name] for name in ("key", "init")}
    theirs |= _completed(cls, stored["config"] | inherited(stored))
    ours = {name: asked[name] for name in ("key", "init")} | asked["config"]
    code = stored.get("code", {})
    for name, old, new in differences(theirs, ours):
        part = name.removesuffix(".$python").removesuffix(".class")
        renamed = name.endswith(".$python") and part in code
        # Params are compared as the environment gets them, however they were spelt.
        respelt = name == "env_params" and None in (old, new)
        unrecorded = name.endswith(".class") and "code" not in stored
        if not (name in _LENGTHS or renamed or respelt or unrecorded):
            old, new = (x["$python"] if is_code(x) else x for x in (old, new))
            name = name.removesuffix(".$python")
            yield f"{name} is {json.dumps(old)} there, not {json.dumps(new)}"
    yield from _code_changes(code, asked["code"])


def _code_changes(stored: Fingerprints, current: Fingerprints) -> Iterator[str]:
    """Words for each part that computes something else than it did."""
    for name in sorted(stored.keys() & current.keys()):
        old, new = stored[name], current[name]
        settings = [
            f"{name}'s {setting} is {was} there, not {now}"
            for setting, was, now in differences(old.get("settings"), new.get("settings"))
            if setting in old["settings"] and setting in new["settings"]
        ]
        if "program" in old and old["tools"] == new.get("tools"):
            same = old["program"] == new["program"]
        else:
            same = _alike(old.get("outputs"), new.get("outputs"))
        yield from settings or ([] if same else [f"{name} computed something else there"])


def _alike(old: list[float] | None, new: list[float] | None) -> bool:
    if old is None or new is None:
        return True
    return len(old) == len(new) and np.allclose(old, new, rtol=1e-3, atol=1e-6)


def _completed(cls: type[Settings], stored: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, with the default for each that came later."""
    completed = dict(stored)
    for field in dataclasses.fields(cls):
        group = group_of(hints(cls)[field.name])
        if field.name not in stored:
            completed[field.name] = to_json(field.default)
        elif group and isinstance(stored[field.name], dict):
            completed[field.name] = _completed(group, stored[field.name])
    return completed
