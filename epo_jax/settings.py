"""What all config dataclasses share: checks read from annotations, and pytree flattening."""

import dataclasses
import difflib
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any, Literal, Self, dataclass_transform

import jax
import numpy as np

from epo_jax.fingerprints import content


class ConfigError(ValueError):
    """A setting that cannot work. The message names it, its value and one that would work."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """The closed interval that a number must lie in, and how an error words it."""

    low: float
    high: float
    words: str
    example: float


_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).tiny)

_MOST = 2**31 - 1  # that JAX's integers hold

Natural = Annotated[int, Limits(0, _MOST, "a whole number of at least 0, under 2**31", 1)]
Count = Annotated[int, Limits(1, _MOST, "a whole number of at least 1, under 2**31", 1)]
Several = Annotated[int, Limits(2, _MOST, "a whole number of at least 2, under 2**31", 2)]
Length = Annotated[int, Limits(1, math.inf, "a whole number of at least 1", 1)]
# Each of these is traced and compiled on its own.
Layers = Annotated[int, Limits(1, 256, "a whole number from 1 to 256", 2)]
Members = Annotated[int, Limits(2, 256, "a whole number from 2 to 256", 5)]
NonNegative = Annotated[float, Limits(0, _LARGEST, "a finite number of at least 0", 0.001)]
Positive = Annotated[float, Limits(_SMALLEST, _LARGEST, "a finite number above 0", 1.0)]
AboveOne = Annotated[float, Limits(1 + 1e-6, _LARGEST, "a finite number above 1", 3.0)]
Fraction = Annotated[float, Limits(0, 1, "a number from 0 to 1", 0.95)]
Finite = Annotated[float, Limits(-_LARGEST, _LARGEST, "a finite number", 1.0)]

STATIC = "static"
"""Marks a float that decides a shape, so that it cannot be a pytree leaf."""
TRACED = "traced"
"""Marks a field of any other type whose value is a pytree of leaves."""


@jax.tree_util.register_static
class _Auto(str):
    """A word that is no pytree leaf, and that counts as off until something is chosen."""

    def __bool__(self) -> bool:
        return False


AUTO: Any = _Auto("auto")
"""The default of a setting whose value is chosen when a run starts."""


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO


@dataclasses.dataclass(frozen=True)
class _Static:
    """The values of a config's static fields, which compare by their content."""

    values: tuple[Any, ...] = dataclasses.field(compare=False)
    content: tuple[Hashable, ...] = dataclasses.field(repr=False)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Base of the config classes: frozen, keyword-only, checked when built, and a pytree.

    Floats are leaves, so a new value compiles nothing and a sweep is one `jax.vmap`. Everything
    else is static.
    """

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)
        names = [field.name for field in dataclasses.fields(cls)]
        traced = [name for name in names if _is_traced(hints(cls)[name])]
        static = [name for name in names if name not in traced]

        def flatten(self: Settings) -> tuple[list[Any], _Static]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in traced]
            values = tuple(getattr(self, name) for name in static)
            return children, _Static(values, tuple(map(content, values)))

        def unflatten(fixed: Any, children: Iterable[Any]) -> Settings:
            # JAX rebuilds trees around placeholders, which the checks would refuse.
            self = object.__new__(cls)
            vars(self).update(zip(static + traced, [*fixed.values, *children], strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            hint = hints(type(self))[field.name]
            value = getattr(self, field.name)
            if is_auto(value) and is_auto(field.default):
                value = AUTO
            else:
                value = _checked(field.name, value, hint, field.default)
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        """With only what differs from the defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = [f"{field.name}={x!r}" for field, x in values if repr(x) != repr(field.default)]
        return f"{type(self).__name__}({', '.join(shown)})"

    def where_auto(self, **values: Any) -> Self:
        """With each of `values` whose field is still "auto"."""
        chosen = {name: value for name, value in values.items() if is_auto(getattr(self, name))}
        return dataclasses.replace(self, **chosen)


def suggest(name: object, known: Iterable[str]) -> str:
    """Words for an error: the known name nearest to `name`, or all of them if none is near."""
    by_lower_case = {option.lower(): option for option in known}
    near = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if near:
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    return f"Use one of: {', '.join(map(repr, by_lower_case.values())) or '(there are none)'}."


def is_built_in(settings: Settings) -> bool:
    """Whether its class is ours, and not one that a user has derived."""
    return type(settings).__module__.startswith("epo_jax.")


def is_tracer(tree: Any) -> bool:
    """Whether any leaf is being traced, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(*values: Any) -> bool:
    """Whether each is an array with numbers in it, and no tracer, shape or other placeholder."""
    arrays = all(isinstance(x, np.ndarray | np.generic | jax.Array) for x in values)
    return arrays and not is_tracer(values)


hints: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)
"""A config class's annotations, with their limits and marks."""


def group_of(hint: Any) -> type[Settings] | None:
    """The config class that a field holds, if it holds one."""
    return next(filter(_is_settings, (hint, *typing.get_args(hint))), None)


def _is_traced(hint: Any) -> bool:
    marks = getattr(hint, "__metadata__", ())
    if STATIC in marks:
        return False
    if TRACED in marks or hint is float or _is_settings(hint):
        return True
    return any(_is_traced(part) for part in typing.get_args(hint))


def _is_settings(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Settings)


def _checked(name: str, value: Any, hint: Any, default: Any) -> Any:
    """The value in the type that `hint` asks for, or a `ConfigError`."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        meant = next((part for part in parts if _is_meant_as(value, part)), parts[0])
        return _checked(name, value, meant, default)
    if origin is Annotated and isinstance(parts[1], Limits):
        return _checked_number(name, value, parts[0], parts[1], default)
    if origin is Literal and not (isinstance(value, str) and value in parts):
        raise ConfigError(f"{name}={value!r} is unknown. {suggest(value, parts)}")
    if origin is Callable and not callable(value):
        raise ConfigError(f"{name}={value!r} must be a function, or None.")
    if origin is tuple and parts[-1] is ...:
        if not isinstance(value, tuple | list) or not value:
            raise ConfigError(
                f"{name}={value!r} must be a list of at least one, such as {default}."
            )
        return tuple(_checked(name, item, parts[0], None) for item in value)
    if origin is tuple:
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            raise ConfigError(f"{name}={value!r} must be a pair of numbers, such as (0, 500).")
        return tuple(_checked(name, *pair, None) for pair in zip(value, parts, strict=True))
    if hint is bool and not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name}={value!r} must be True or False.")
    if _is_settings(hint) and not isinstance(value, hint):
        raise ConfigError(f"{name}={value!r} must be an instance, such as {hint.__name__}().")
    return value


def _is_meant_as(value: Any, hint: Any) -> bool:
    """Whether the value is of the kind that this member of a union names."""
    kind = typing.get_origin(hint) or hint
    if kind is tuple:
        return isinstance(value, tuple | list)
    return kind is Any or (isinstance(kind, type) and isinstance(value, kind))


def _checked_number(name: str, value: Any, kind: type, limits: Limits, default: Any) -> Any:
    if kind is float and isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, numbers.Real | np.ndarray | jax.Array) and not is_tracer(value):
        array = np.asarray(value)
        within = array.dtype.kind in "iuf" and np.all(
            np.isfinite(array) & (limits.low <= array) & (array <= limits.high)
        )
        if within and kind is float:
            return value if array.ndim else float(array)  # an array is a sweep, yet to be mapped
        if within and array.ndim == 0 and array == np.floor(array):
            return int(array)  # a count may be written 1e6
    example = limits.example if default is None or is_auto(default) else default
    raise ConfigError(f"{name}={value!r} must be {limits.words}, such as {example}.")
