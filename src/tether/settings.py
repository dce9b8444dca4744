"""Declares a setting once. Checking, flags, TOML and the reference page all read that declaration."""

import dataclasses
import functools
import math
import numbers
import operator
import re
import types
from collections.abc import Callable, Iterable, Mapping
from typing import (
    Any,
    Literal,
    NamedTuple,
    NewType,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from tether import parsing
from tether.errors import TetherError, did_you_mean

T = TypeVar("T")

MAX_ITEMS = 16
# The type of a setting that maps some names to others. Python and TOML give it as a table, and a flag as NAME=VALUE.
Pairs = tuple[tuple[str, str], ...]
# A number, or a formula of the observation such as `obs[3]`, as text.
Formula = NewType("Formula", str)


class Sizes(NamedTuple):
    """The facts about a run from which an automatic setting, one that is left as None, gets its value."""

    spaces: Any
    steps: int = 1_000_000  # the environment steps of the whole run
    batch: int = 256  # the environment steps of one update
    enforces_while_sampling: bool = False  # the limits are enforced on the policy that samples its actions
    started: bool = False  # the run starts from a policy, a controller or logs


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of a setting, which goes in its field's `Annotated` type.

    `low` and `high` are inclusive bounds, and `above` and `below` are exclusive ones.
    """

    help: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None
    # Recognises a Python object that may stand in for the value, such as an Optax optimiser.
    accepts: Callable[[Any], bool] | None = None
    # Computes the value that None stands for, from the run's sizes and the record that the setting is in.
    automatic: Callable[[Sizes, Any], Any] | None = None
    # The part of a run's memory that grows with this setting, so that a run that would not fit can say what to lower.
    sizes: Literal["weights", "state", "update"] | None = None
    # The values that `tune` tries, beside the default.
    tried: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Field:
    """One setting of a record, which is a class that has the decorator `record`."""

    name: str
    kind: Any  # its type; of a union, the first member
    optional: bool  # whether it may be None
    default: Any
    setting: Setting

    @property
    def python_only(self) -> bool:
        return self.kind is object

    @property
    def allowed(self) -> str:
        """What the setting takes, in words."""
        if get_origin(self.kind) is Literal:
            description = "one of " + ", ".join(get_args(self.kind))
        else:
            description = _KINDS[self.kind]
            bounds = " and ".join(f"{phrase} {bound:,}" for phrase, _, bound in self._bounds)
            if bounds:
                description += f", {bounds}"
        return f"{description}, or none" if self.optional else description

    def read(self, value: Any) -> Any:
        """The checked value, from Python, from TOML or from the text of a flag."""
        is_none = value is None or (isinstance(value, str) and parsing.unquoted(value).lower() in parsing.NONE_WORDS)
        if self.optional and is_none:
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

    @property
    def _bounds(self) -> list[tuple[str, Callable[[float, float], bool], float]]:
        """Each bound that is given, with its phrase and the comparison that a value must pass."""
        bounds = [
            ("at least", operator.ge, self.setting.low),
            ("above", operator.gt, self.setting.above),
            ("at most", operator.le, self.setting.high),
            ("below", operator.lt, self.setting.below),
        ]
        return [(phrase, passes, bound) for phrase, passes, bound in bounds if bound is not None]

    def _convert(self, kind: Any, value: Any) -> Any:
        if get_origin(kind) is Literal:
            choices = {normalised_name(choice): choice for choice in get_args(kind)}
            return choices[normalised_name(parsing.unquoted(str(value)))]
        if kind == Pairs:
            return self._convert_pairs(value)
        if get_origin(kind) is tuple:
            return self._convert_list(get_args(kind)[0], value)
        if kind is bool:
            return parsing.BOOLEAN_WORDS[parsing.unquoted(str(value)).lower()]
        if kind in (str, Formula) and isinstance(value, str):
            return value.strip() if kind is Formula else value
        if kind is Formula and isinstance(value, numbers.Real) and not isinstance(value, bool):
            return str(value)
        if kind not in (int, float) or isinstance(value, bool):
            raise TypeError
        number = self._convert_number(kind, value)
        if not math.isfinite(number) or not all(passes(number, bound) for _, passes, bound in self._bounds):
            raise ValueError
        return number

    def _convert_list(self, item_kind: Any, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and item_kind is Formula:
            value = parsing.formulas(value)
        elif isinstance(value, str):
            value = parsing.sizes(value, self.setting.high) if item_kind is int else parsing.items(value)
        items = list(value) if isinstance(value, Iterable) else [value]
        if len(items) > MAX_ITEMS:
            raise ValueError
        return tuple(self._convert(item_kind, item) for item in items)

    def _convert_pairs(self, value: Any) -> Pairs:
        if isinstance(value, str):
            value = [value]
        pairs = []
        for item in value.items() if isinstance(value, Mapping) else value:
            name, mapped = parsing.unquoted(item).split("=") if isinstance(item, str) else item
            pairs.append((self._convert(Formula, name), self._convert(Formula, mapped)))
        if len(pairs) > MAX_ITEMS or len(dict(pairs)) < len(pairs) or not all(all(pair) for pair in pairs):
            raise ValueError
        return tuple(pairs)

    def _convert_number(self, kind: type, value: Any) -> float:
        if kind is int:
            return int(value) if isinstance(value, numbers.Integral) else parsing.count(str(value))
        if not isinstance(value, str):
            return float(value)
        may_be_thousands = (self.setting.high or self.setting.below or math.inf) >= 1000
        if may_be_thousands:
            parsing.warn_if_point_may_mark_thousands(self.name, value)
        return float(parsing.number(value))


_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Formula: "a number or a formula",
    tuple[int, ...]: f"a list of up to {MAX_ITEMS} whole numbers",
    tuple[str, ...]: f"a list of up to {MAX_ITEMS} names",
    tuple[Formula, ...]: f"a list of up to {MAX_ITEMS} numbers or formulas",
    Pairs: f"up to {MAX_ITEMS} pairs NAME=VALUE with different names",
    object: "an Equinox module",
}


def normalised_name(name: str) -> str:
    """A name without its case and punctuation, so that `ReplayTRPO` is `replay-trpo`."""
    return re.sub(r"[-_\s]", "", name.lower())


def fields(record_type: Any) -> dict[str, Field]:
    hints = get_type_hints(record_type, include_extras=True)
    declared = {}
    for field in dataclasses.fields(record_type):
        kind, setting = get_args(hints[field.name])
        members = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
        declared[field.name] = Field(field.name, members[0], type(None) in members, field.default, setting)
    return declared


def values(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in fields(type(settings))}


def from_table(record_type: type[T], table: Mapping[str, Any]) -> T:
    """A record from those of the table's entries that are its settings."""
    return record_type(**{name: table[name] for name in fields(record_type) if name in table})


def with_automatic_values(settings: T, sizes: Sizes) -> T:
    """The record with a value for each automatic setting that was left as None."""
    automatic = {
        name: field.setting.automatic(sizes, settings)
        for name, field in fields(type(settings)).items()
        if field.setting.automatic and getattr(settings, name) is None
    }
    return dataclasses.replace(settings, **automatic) if automatic else settings  # type: ignore[type-var]


def refuse_unknown(given: Mapping[str, Any], known: Iterable[str], owner: str) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            hint = did_you_mean(name, names) or f" It has: {', '.join(names)}."
            raise TetherError(f"{owner} has no setting {name!r:.80}.{hint}")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: type[T]) -> type[T]:
    """A class decorator, which makes a frozen dataclass whose fields are checked against their `Setting`."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    assign = cls.__init__

    @functools.wraps(assign)
    def check_and_assign(self: T, **given: Any) -> None:
        declared = fields(cls)
        refuse_unknown(given, declared, cls.__name__)
        assign(self, **{name: declared[name].read(value) for name, value in given.items()})

    cls.__init__ = check_and_assign  # type: ignore[assignment,method-assign]
    return cls
