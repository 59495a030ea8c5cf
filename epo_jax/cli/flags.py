"""A command-line flag for every setting, made from the config classes."""

import ast
import dataclasses
import itertools
import json
import re
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import tyro
from docstring_parser import parse_from_object

from epo_jax.algorithms import TRAINERS
from epo_jax.settings import ConfigError, Settings, group_of, hints

_WORDS = {"on": True, "true": True, "off": False, "false": False, "none": None, "null": None}
_IN_PYTHON_ONLY = ("env", "optimizer", "addons", "player")


class Setting(NamedTuple):
    path: tuple[str, ...]
    hint: Any
    default: Any
    help: str

    @property
    def identifier(self) -> str:
        return "__".join(self.path)


def settings_of(cls: type[Settings], prefix: tuple[str, ...] = ()) -> Iterator[Setting]:
    """All fields, those of groups included."""
    helps = _helps(cls)
    for field in dataclasses.fields(cls):
        hint, path = hints(cls)[field.name], (*prefix, field.name)
        yield Setting(path, hint, field.default, helps[field.name])
        if group := group_of(hint):
            yield from settings_of(group, path)


def flags_class() -> type:
    """A dataclass for tyro with all algorithms' settings. One that is not given stays `...`."""
    fields: dict[str, Any] = {}
    for setting in itertools.chain.from_iterable(map(settings_of, TRAINERS)):
        kinds = _kinds(setting.hint)
        always_on = group_of(setting.hint) is setting.hint
        if setting.path[0] not in _IN_PYTHON_ONLY and Callable not in kinds and not always_on:
            fields.setdefault(setting.identifier, (setting.identifier, _flag(setting, kinds), ...))
    return dataclasses.make_dataclass("Settings", fields.values())


def given(flags: Any) -> dict[str, Any]:
    """The flags that were given, nested as in a config file."""
    nested: dict[str, Any] = {}
    for identifier, value in vars(flags).items():
        if value is ...:
            continue
        *groups, name = identifier.split("__")
        place = nested
        for group in groups:
            if place.get(group, True) is True:
                place[group] = {}
            if not isinstance(place := place[group], dict):
                raise ConfigError(f"--{group} is off, so --{group}.{name} has nothing to set.")
        place[name] = value
    return nested


def swept(arguments: tuple[str, ...]) -> dict[str, list[Any]]:
    """From each NAME=A,B,... A value with commas of its own goes in brackets."""
    over: dict[str, list[Any]] = {}
    for argument in arguments:
        name, _, words = argument.partition("=")
        if not words or (name := name.replace("-", "_")) in over:
            raise ConfigError(
                f"--sweep {argument} must name a setting once, with its values, such as "
                "learning_rate=1e-3,3e-4."
            )
        values = re.findall(r"(?:\[.*?\]|\{.*?\}|[^,])+", words)
        over[name] = [_value(word.strip()) for word in values]
    return over


def _flag(setting: Setting, kinds: list[Any]) -> Any:
    switch = bool in kinds or group_of(setting.hint)
    # A flag that takes one number must leave the next word alone, so its list is written 64,32.
    several = tuple in kinds and not isinstance(setting.default, int)
    choices = [kind for kind in kinds if isinstance(kind, str)]
    if switch:
        metavar = "[on|off]"
    elif setting.path[0] in ("env_kwargs", "env_params"):
        metavar = "JSON"
    elif choices:
        metavar = "{" + ",".join(choices) + "}"
    else:
        metavar = "N" if int in kinds else "KEY" if str in kinds else "X"

    def parse(words: list[str]) -> Any:
        values = list(map(_value, words))
        if switch and not values:
            return True
        if several and values != [None]:
            return values
        return values[0] if len(values) == 1 else values

    spec = tyro.constructors.PrimitiveConstructorSpec(
        nargs="*" if switch or several else 1,
        metavar=f"{metavar} ..." if several else metavar,
        instance_from_str=parse,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(value)],
    )
    default = "on" if isinstance(setting.default, Settings) else setting.default
    if isinstance(default, tuple):
        default = [round(x, 2) if isinstance(x, float) else x for x in default]
    words = {"help": setting.help, "help_behavior_hint": f"(default: {default})"}
    return Annotated[Any, spec, tyro.conf.arg(name=".".join(setting.path), **words)]  # type: ignore[call-overload]


def _value(word: str) -> Any:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    for read in (json.loads, ast.literal_eval):
        try:
            return read(word)
        except (ValueError, SyntaxError):
            continue
    return word


def _kinds(hint: Any) -> list[Any]:
    """Every type and literal that an annotation mentions."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _kinds(parts[0])
    if origin is Literal:
        return list(parts)
    return [origin or hint, *(kind for part in parts for kind in _kinds(part))]


def _helps(cls: type) -> dict[str, str]:
    """The string under each field, in this class and its bases."""
    bases = reversed(cls.__mro__[: cls.__mro__.index(Settings)])
    fields = (field for base in bases for field in parse_from_object(base).params)
    return {field.arg_name: " ".join((field.description or "").split()) for field in fields}
