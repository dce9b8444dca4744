"""Declares a setting once. Checking, flags, TOML and the reference page all read that declaration."""

import dataclasses
import functools
import math
import numbers
import operator
import re
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, Union, dataclass_transform, get_args, get_origin, get_type_hints

from tether import parsing
from tether.errors import TetherError, did_you_mean

T = TypeVar("T")

_MOST_ITEMS = 16


class Sizes(NamedTuple):
    """What a default may depend on."""

    spaces: Any
    steps: int = 1_000_000
    batch: int = 256
    enforces_while_sampling: bool = False  # training holds the policy that samples to a limit
    started: bool = False  # from a policy, a controller or logs


@dataclasses.dataclass(frozen=True)
class Setting:
    """Goes in a field's `Annotated` type. `low` and `high` are allowed values; `above` and `below` are not."""

    help: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None
    # Recognises a Python object that may stand in for the value, such as an Optax optimiser.
    accepts: Callable[[Any], bool] | None = None
    # What None stands for, given the run's sizes and the record that the setting is in.
    automatic: Callable[[Sizes, Any], Any] | None = None
    # The part of a run's memory that grows with it, so that a run that would not fit can say what to lower.
    sizes: Literal["weights", "state", "update"] | None = None
    # The values that `tune` tries, beside the default.
    tried: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Field:
    """One declared setting of a record."""

    name: str
    kind: Any
    optional: bool
    default: Any
    setting: Setting

    @property
    def python_only(self) -> bool:
        return self.kind is object

    @property
    def allowed(self) -> str:
        """What the setting takes, in words."""
        if get_origin(self.kind) is Literal:
            words = "one of " + ", ".join(get_args(self.kind))
        else:
            bounds = {"at least": "low", "above": "above", "at most": "high", "below": "below"}
            given = {word: getattr(self.setting, name) for word, name in bounds.items()}
            span = " and ".join(f"{word} {bound:,}" for word, bound in given.items() if bound is not None)
            words = ", ".join(filter(None, [_KINDS[self.kind], span]))
        return words + (", or none" if self.optional else "")

    def read(self, value: Any) -> Any:
        """The checked value, from Python, TOML or the text of a flag."""
        if self.optional and (
            value is None or (isinstance(value, str) and parsing.unquoted(value).lower() in parsing.NOTHING)
        ):
            return None
        if self.setting.accepts and self.setting.accepts(value):
            return value
        try:
            return self._convert(self.kind, value)
        except parsing.Ambiguous as error:
            raise TetherError(f"{self.name}: {error}") from None
        except (ValueError, TypeError, KeyError, ArithmeticError):
            hint = did_you_mean(str(value), get_args(self.kind)) if get_origin(self.kind) is Literal else ""
            raise TetherError(f"{self.name} must be {self.allowed}, not {value!r:.80}.{hint}") from None

    def _convert(self, kind: Any, value: Any) -> Any:
        if get_origin(kind) is Literal:
            return {plain(choice): choice for choice in get_args(kind)}[plain(parsing.unquoted(str(value)))]
        if get_origin(kind) is tuple:
            if isinstance(value, str):
                value = parsing.sizes(value, self.setting.high) if kind == tuple[int, ...] else parsing.items(value)
            items = list(value) if isinstance(value, Iterable) else [value]
            if len(items) > _MOST_ITEMS:
                raise ValueError
            return tuple(self._convert(get_args(kind)[0], item) for item in items)
        if kind is bool:
            return parsing.TRUTHS[parsing.unquoted(str(value)).lower()]
        if kind is str and isinstance(value, str):
            return value
        if kind not in (int, float) or isinstance(value, bool):
            raise TypeError
        number, it = self._number(kind, value), self.setting
        bounds = {operator.ge: it.low, operator.le: it.high, operator.gt: it.above, operator.lt: it.below}
        if not math.isfinite(number) or not all(x is None or holds(number, x) for holds, x in bounds.items()):
            raise ValueError
        return number

    def _number(self, kind: type, value: Any) -> float:
        if kind is int:
            return int(value) if isinstance(value, numbers.Integral) else parsing.count(str(value))
        if not isinstance(value, str):
            return float(value)
        if (self.setting.high or self.setting.below or math.inf) >= 1000:
            parsing.doubt_point(self.name, value)
        return float(parsing.number(value))


_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple[int, ...]: f"a list of up to {_MOST_ITEMS} whole numbers",
    tuple[str, ...]: f"a list of up to {_MOST_ITEMS} names",
    object: "an Equinox module",
}


def plain(name: str) -> str:
    """A name without its case and punctuation, so that `ReplayTRPO` is `replay-trpo`."""
    return re.sub(r"[-_\s]", "", name.lower())


def fields(record_type: Any) -> dict[str, Field]:
    hints = get_type_hints(record_type, include_extras=True)
    declared = {}
    for field in dataclasses.fields(record_type):
        kind, setting = get_args(hints[field.name])
        optional = get_origin(kind) in (Union, types.UnionType) and type(None) in get_args(kind)
        kind = get_args(kind)[0] if get_origin(kind) in (Union, types.UnionType) else kind
        declared[field.name] = Field(field.name, kind, optional, field.default, setting)
    return declared


def values(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in fields(type(settings))}


def from_table(record_type: type[T], table: Mapping[str, Any]) -> T:
    """A record from those of the table's entries that are its settings."""
    return record_type(**{name: table[name] for name in fields(record_type) if name in table})


def with_automatic_values(settings: T, sizes: Sizes) -> T:
    """With a value for each setting that was left to depend on the sizes."""
    usual = {
        name: field.setting.automatic(sizes, settings)
        for name, field in fields(type(settings)).items()
        if field.setting.automatic and getattr(settings, name) is None
    }
    return dataclasses.replace(settings, **usual) if usual else settings  # type: ignore[type-var]


def refuse_unknown(given: Mapping[str, Any], known: Iterable[str], owner: str) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            hint = did_you_mean(name, names) or f" It has: {', '.join(names)}."
            raise TetherError(f"{owner} has no setting {name!r:.80}.{hint}")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass whose fields are checked against their `Setting`."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    assign = cls.__init__

    @functools.wraps(assign)
    def check_and_assign(self: T, **given: Any) -> None:
        declared = fields(cls)
        refuse_unknown(given, declared, cls.__name__)
        assign(self, **{name: declared[name].read(value) for name, value in given.items()})

    cls.__init__ = check_and_assign  # type: ignore[assignment,method-assign]
    return cls
