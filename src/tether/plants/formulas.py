"""The formulas of a plant, such as its reward and its outputs, and the `v` from which they read its values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tether.errors import TetherError, did_you_mean
from tether.expressions.expression import Expression


class Formula:
    """An expression such as `"level - target"`, or a function of `v`. `what` names it in an error."""

    def __init__(self, given: Any, what: str) -> None:
        self.what = what
        self.function: Callable[..., Any] | None = None
        self.expression: Expression | None = None
        if callable(given):
            self.function = given
        elif isinstance(given, str):
            try:
                self.expression = Expression(given)
            except TetherError as error:
                # The advice that follows "Use" is about the inputs of a cost.
                reason = str(error).replace("this cost", what, 1).partition(" Use info keys")[0]
                raise TetherError(f"{reason} A function of v can compute anything.") from None
        else:
            raise TetherError(f"{what} must be an expression as text, or a function of v, not {given!r:.60}.")

    @property
    def names(self) -> tuple[str, ...]:
        """The names that an expression reads. Those of a function are not known until it runs."""
        if self.expression is None:
            return ()
        return (*self.expression.keys, *sorted(self.expression.inputs - {"info"}))

    def __call__(self, values: "Values", xp: Any) -> Any:
        if self.function:
            value = self.function(values)
        else:
            assert self.expression
            read = {name: values[name] for name in self.names}
            value = self.expression(None, read.get("action"), read, xp=xp, missing_as_zero=False)
        return one_number(value, self.what, xp)


def one_number(value: Any, what: str, xp: Any) -> Any:
    if value is None or isinstance(value, str | Mapping) or xp.asarray(value).size != 1:
        raise TetherError(f"{what} must be one number, not {value!r:.60}.")
    return xp.asarray(value, float).reshape(())


def names_read_from(values: "Values") -> set[str]:
    """This is not a method, because every attribute of `v` is the user's to name."""
    return values._read


def unknown_name_error(name: Any, where: str, known: Sequence[str], kind: str = "name") -> TetherError:
    hint = did_you_mean(str(name), known) or f" It has: {', '.join(known) or 'none':.300}."
    return TetherError(f"{where} names {name!r:.60}, but the plant has no such {kind}.{hint}")


class Values:
    """The `v` that a plant's functions take. A value is read as `v.level`, or as `v["tank.level"]`.

    An output is computed when it is first read. An array, such as an FMU's `y`, is made of its entries.
    """

    def __init__(
        self, known: Mapping[str, Any], outputs: Mapping[str, Formula], arrays: Mapping[str, Sequence[str]], xp: Any
    ) -> None:
        self._known = dict(known)
        self._outputs = outputs
        self._arrays = arrays
        self._xp = xp
        self._unfinished: list[str] = []
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        if name in self._known:
            return self._known[name]
        if name in self._arrays:
            return self._xp.stack([self[entry] for entry in self._arrays[name]])
        if name not in self._outputs:
            raise unknown_name_error(name, "a function of the plant", list(self))
        if name in self._unfinished:
            raise TetherError(f"the output {name} depends on itself: {' reads '.join([*self._unfinished, name])}.")
        self._unfinished.append(name)
        self._known[name] = self._outputs[name](self, self._xp)
        self._unfinished.pop()
        return self._known[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._known, *self._outputs, *self._arrays]))

    def __repr__(self) -> str:
        return f"Values({self._known})"
