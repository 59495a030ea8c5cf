"""Configs as JSON. What is Python code is stored by name alone, and is never imported."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from epo_jax.fingerprints import is_key
from epo_jax.settings import ConfigError, Settings, group_of, hints, is_auto, is_built_in, suggest


def to_json(value: Any) -> Any:
    if is_key(value):
        return {"$key": jax.random.key_data(value).tolist()}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return {"$array": value.tolist(), "dtype": str(value.dtype)} if value.ndim else value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(name): to_json(item) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not _is_code(value):
        fields = {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
        derived = isinstance(value, Settings) and not is_built_in(value)
        return fields | ({"class": to_json(type(value))} if derived else {})
    if isinstance(value, list | tuple) and not _is_code(value):
        return list(map(to_json, value))
    named = value if hasattr(value, "__qualname__") else type(value)
    return {"$python": named.__qualname__}


def is_code(stored: Any) -> bool:
    """Whether this stands for a function or an instance that JSON could not hold."""
    return isinstance(stored, dict) and "$python" in stored


def without_code(stored: Any) -> Any:
    """Without functions, instances, and the settings of classes that a user has derived."""
    if not isinstance(stored, dict):
        return stored
    return {
        name: without_code(item)
        for name, item in stored.items()
        if not (is_code(item) or (isinstance(item, dict) and is_code(item.get("class"))))
    }


def from_json[Group: Settings](
    cls: type[Group], stored: Any, base: Group | None = None, prefix: str = ""
) -> Group:
    """`base`, or else the defaults, with the fields in `stored`. A group may be just true."""
    if not isinstance(stored, dict):
        raise ConfigError(
            f"{prefix.rstrip('.') or 'A config'} must be a JSON object, not {stored!r}."
        )
    fields = {field.name: field.default for field in dataclasses.fields(cls)}
    changes = {}
    for name, value in stored.items():
        if name not in fields:
            raise ConfigError(f"{prefix + name!r} is not a setting. {suggest(name, fields)}")
        group = group_of(hints(cls)[name])
        if is_auto(value):
            changes[name] = value
        elif group and value is not None and value is not False:
            start: Any = (getattr(base, name) if base else fields[name]) or None
            changes[name] = from_json(
                group, {} if value is True else value, start, f"{prefix}{name}."
            )
        else:
            changes[name] = None if group else _decoded(value, prefix + name)
    try:
        return dataclasses.replace(base, **changes) if base else cls(**changes)
    except ConfigError as error:
        raise ConfigError(prefix + str(error)) from None


def differences(stored: Any, asked: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted name and both values of each field in which two stored configs differ."""
    if isinstance(stored, dict) and isinstance(asked, dict):
        for field in stored | asked:
            yield from differences(
                stored.get(field), asked.get(field), f"{name}.{field}".strip(".")
            )
    elif stored != asked and str(stored) != str(asked):  # NaN differs from itself
        yield name, stored, asked


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f'{path} must hold a JSON object, such as {{"total_steps": 1e6}}.')
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, value in pairs:
        if name in content:
            raise ValueError(f"{name!r} is given twice")
        content[name] = value
    return content


def _is_code(value: Any) -> bool:
    """An optimiser is a tuple of functions, and an environment or a policy may be a dataclass."""
    return callable(value) or any(hasattr(value, name) for name in ("update", "reset", "act"))


def _decoded(value: Any, name: str) -> Any:
    if not isinstance(value, dict):
        return value
    if is_code(value):
        raise ConfigError(f"{name} was Python's {value['$python']}, which a file cannot supply.")
    if "$key" in value:
        return jax.random.wrap_key_data(jax.numpy.array(value["$key"], np.uint32))
    if "$array" in value:
        return np.array(value["$array"], value["dtype"])
    return {key: _decoded(item, f"{name}.{key}") for key, item in value.items()}
