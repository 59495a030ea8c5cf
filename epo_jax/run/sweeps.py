"""`sweep`: several settings and seeds as one job, each run in an ordinary folder."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from epo_jax.agents.policy import Policy
from epo_jax.algorithms import TRAINERS
from epo_jax.algorithms.common import AgentSettings
from epo_jax.run import devices as pool
from epo_jax.run import lockstep
from epo_jax.run.hosts import Hosts
from epo_jax.run.loop import Loop, NonFiniteError
from epo_jax.run.planning import check_kind
from epo_jax.run.train import Request, Result, opened, plan_run, result_of
from epo_jax.settings import ConfigError, Settings
from epo_jax.store.folder import local_path
from epo_jax.store.stored_config import from_json
from epo_jax.store.sweep_folders import Labels, entry_and_task, folder_of


class Member(NamedTuple):
    labels: Labels
    seed: int
    config: AgentSettings

    def folder(self, root: Path | None) -> Path | None:
        return root and folder_of(root, self.labels, self.seed)


def sweep(
    config: AgentSettings | Mapping[str, AgentSettings],
    over: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: int | Iterable[int] = 1,
    run_dir: str | os.PathLike[str] | None = None,
    together: bool | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
    init: Policy | None = None,
    checkpoint_seconds: float = 60.0,
    track: Sequence[str] = (),
) -> dict[str, Any]:
    """Train every combination of the values in `over`, from a config or from several by name.

    Returns each label's list of results, by task if "env" is swept, as `compare` and `plot` take
    them. Runs that differ in floats and seeds alone go `together`, under one `jax.vmap`, by
    default on an accelerator. One that diverges gives a warning, and its result until then.

        results = sweep(config, {"learning_rate": [1e-3, 3e-4], "actor.width": [64, 128]}, seeds=5)
    """
    named = config.items() if isinstance(config, Mapping) else [(None, config)]
    configs = {}
    for name, base in named:
        check_kind(base)
        for labels, changes in combinations(over or {}):
            configs[labels if name is None else (str(name), *labels)] = _changed(base, changes)
    members = members_of(configs, seeds)
    request = Request(devices, init, checkpoint_seconds, track)
    results: dict[str, Any] = {}
    for member, result in zip(
        members, train_all(members, request, run_dir, together, progress), strict=True
    ):
        entry, task = entry_and_task(member.labels)
        entry = entry or "result"
        if task:
            results.setdefault(entry, {}).setdefault(task, []).append(result)
        else:
            results.setdefault(entry, []).append(result)
    return results


def combinations(over: Mapping[str, Sequence[Any]]) -> list[tuple[Labels, dict[str, Any]]]:
    """Each one's labels, and its values nested as in a config file."""
    axes = []
    for name, values in over.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not len(values):
            raise ConfigError(f"The sweep has {values!r} for {name}. A list of values would work.")
        listed = values.tolist() if hasattr(values, "tolist") else values
        axes.append({f"{name}={_in_words(value)}": (name, value) for value in listed})
        if len(axes[-1]) < len(values):
            raise ConfigError(
                f"The sweep has two values for {name} that read alike. Leave one out, or name "
                "whole configs: sweep({'a': first, 'b': second})."
            )
    found = []
    for labels in itertools.product(*axes):
        nested: dict[str, Any] = {}
        for name, value in (axis[label] for axis, label in zip(axes, labels, strict=True)):
            *groups, last = name.split(".")
            functools.reduce(lambda x, group: x.setdefault(group, {}), groups, nested)[last] = value
        found.append((labels, nested))
    return found


def members_of(configs: dict[Labels, AgentSettings], seeds: int | Iterable[int]) -> list[Member]:
    listed = list(seeds) if isinstance(seeds, Iterable) else [seeds]
    whole = all(isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**31 for seed in listed)
    if whole and not isinstance(seeds, Iterable):
        listed = list(range(seeds))
    if not whole or not listed or len(set(listed)) < len(listed):
        raise ConfigError(f"seeds={seeds!r} must be a count, or different seeds, such as 5.")
    if not configs:
        raise ConfigError("The sweep has no config.")
    return [Member(labels, int(seed), x) for labels, x in configs.items() for seed in listed]


def train_all(
    members: list[Member],
    request: Request,
    run_dir: str | os.PathLike[str] | None,
    together: bool | None,
    progress: bool,
) -> list[Result]:
    root, devices = None if run_dir is None else local_path(run_dir), pool.choose(request.devices)
    # All are checked before any starts, so that the last cannot be refused after hours.
    plans = [plan_run(x.config, jax.random.key(x.seed), x.folder(root), request) for x in members]
    alike = collections.defaultdict(list)
    for index, plan in enumerate(plans):
        alike[jax.tree.structure(plan.trainer), int(plan.trainer.generations)].append(index)
    groups = []
    for indices in alike.values():
        joint = _can_join(plans[indices[0]], len(indices), devices, together)
        groups += [indices] if joint else [[index] for index in indices]

    results = {}
    for indices in groups:
        with opened([plans[index] for index in indices]) as loops:
            _run(loops, progress)
        for index, loop in zip(indices, loops, strict=True):
            results[index] = result_of(loop)
            if loop.fault:
                name = ", ".join([*members[index].labels, f"seed {members[index].seed}"])
                warnings.warn(f"{name} has diverged. {loop.fault}", stacklevel=3)
        if loops[0].signals.caught:  # the program's own handler has had it, and has returned
            raise KeyboardInterrupt
    return [results[index] for index in range(len(members))]


def _run(loops: list[Loop], progress: bool) -> None:
    if len(loops) > 1:
        lockstep.run(loops, progress)
        return
    with contextlib.suppress(NonFiniteError):
        loops[0].run(None, progress)


def _can_join(plan: Any, count: int, devices: pool.Devices, together: bool | None) -> bool:
    if together is False or (together is None and devices[0].platform == "cpu") or count == 1:
        return False
    try:
        if plan.trainer.env.on_host or Hosts(devices).count > 1:
            raise ConfigError("Gymnasium's environments, and several hosts, take runs in turn.")
        share = pool.memory_each(devices) / count
        TRAINERS[type(plan.config)].create(plan.config, len(devices), share)
    except ConfigError as error:
        if together:
            raise ConfigError(f"{count} runs cannot go together. {error}") from None
        return False
    return True


def _changed(config: AgentSettings, changes: dict[str, Any]) -> AgentSettings:
    whole: Any = {name: x for name, x in changes.items() if isinstance(x, Settings)}
    plain = {name: x for name, x in changes.items() if name not in whole}
    return from_json(type(config), plain, dataclasses.replace(config, **whole))


def _in_words(value: Any) -> str:
    if isinstance(value, str | numbers.Number | Settings | tuple | list | dict | None):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
