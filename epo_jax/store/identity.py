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
from epo_jax.settings import AUTO, Settings, group_of, hints, is_auto
from epo_jax.store.arrays import digest, to_arrays
from epo_jax.store.stored_config import (
    differences,
    from_json,
    is_code,
    to_json,
    without_code,
)

Identity = dict[str, Any]
"""What `config.json` holds."""
Fingerprints = dict[str, dict[str, Any]]
"""For each piece of the user's code, any of its "settings", "program", "tools" and "outputs"."""

_MAY_CHANGE = ("total_steps", "generations", "env_processes")


def identify(
    config: AgentSettings, resolved: AgentSettings, key: Array, init: Policy | None
) -> Identity:
    """All that decides a run, but for what its code computes."""
    written = to_json(config)
    return {
        "algorithm": TRAINERS[type(config)].name,
        "key": jax.random.key_data(key).tolist(),
        "init": init and digest(to_arrays(init)),
        "config": written,
        "chosen": {
            name: value
            for name, value in to_json(resolved).items()
            if any(differences(written[name], value))
        },
    }


def settled(stored: Identity) -> dict[str, Any]:
    """Every setting that a run goes by."""
    settings = stored["config"] | stored.get("chosen", {})
    return _completed(config_class(stored["algorithm"]), settings)


def as_stored[Group: Settings](config: Group, stored: Identity) -> Group:
    """The config for going on with a run: what was chosen for it once is not chosen anew."""
    # A format-1 folder does not tell what was left to its defaults, so anything may have been.
    written = stored["config"] if "chosen" in stored else {}
    return with_choices(config, without_code(settled(stored)), written)


def with_choices[Group: Settings](
    group: Group, had: dict[str, Any], written: dict[str, Any]
) -> Group:
    """With what a run `had` for each "auto", unless the run was `written` with a value there."""
    kept, groups = {}, {}
    for name, value in vars(group).items():
        if isinstance(value, Settings) and isinstance(had.get(name), dict):
            inner = written.get(name)
            groups[name] = with_choices(value, had[name], inner if isinstance(inner, dict) else {})
        elif is_auto(value) and is_auto(written.get(name, AUTO)):
            kept[name] = had[name]
    return from_json(type(group), kept, dataclasses.replace(group, **groups))


def conflicts(stored: Identity, asked: Identity) -> Iterator[str]:
    """Words for each way in which the stored run is not the one asked for. "auto" fits any."""
    if stored["algorithm"] != asked["algorithm"]:
        yield f"algorithm is {stored['algorithm']} there, not {asked['algorithm']}"
        return
    theirs, ours = ({"key": x["key"], "init": x["init"]} | settled(x) for x in (stored, asked))
    code = stored.get("code", {})
    # What was None as the run was written, and had a value chosen, may be None again.
    filled = differences(stored["config"], stored["config"] | stored.get("chosen", {}))
    open_ones = {name for name, written, _ in filled if written is None}
    for name, old, new in differences(theirs, ours):
        if new is None and name in open_ones:
            continue
        part = name.removesuffix(".$python").removesuffix(".class")
        renamed = name.endswith(".$python") and part in code
        # Params are compared as the environment gets them, however they were spelt.
        respelt = name == "env_params" and None in (old, new)
        unrecorded = name.endswith(".class") and "code" not in stored
        if not (name in _MAY_CHANGE or renamed or respelt or unrecorded or is_auto(new)):
            old, new = (x["$python"] if is_code(x) else x for x in (old, new))
            name = name.removesuffix(".$python")
            yield f"{name} is {json.dumps(old)} there, not {json.dumps(new)}"
    yield from _code_changes(code, asked.get("code", {}))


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
    """Stored settings, with the default for each that came later. An "auto" one was off."""
    completed = dict(stored)
    for field in dataclasses.fields(cls):
        group = group_of(hints(cls)[field.name])
        if field.name not in stored:
            off = None if group else False
            completed[field.name] = off if is_auto(field.default) else to_json(field.default)
        elif group and isinstance(stored[field.name], dict):
            completed[field.name] = _completed(group, stored[field.name])
    return completed
