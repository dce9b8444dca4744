"""Costs written as text, such as `x_velocity > 3.2`. The text is parsed into a small tree, and never run."""

import ast
import functools
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tether.errors import TetherError, did_you_mean
from tether.expressions.operations import FUNCTIONS, OPERATORS, Operation, join

LONGEST = 500
DEEPEST = 32
# What a cost may read besides obs, action and info.
FURTHER = ("next_obs", "previous_action", "reward", "terminated", "truncated", "env")

_GRAMMAR = (
    f"Use info keys, obs, action, {', '.join(FURTHER)}.NAME, numbers, [i] and [i:j], + - * / % **, comparisons, "
    f"and, or, not, and {', '.join(FUNCTIONS)}."
)
_INSTEAD: dict[type, str] = {
    ast.BitAnd: "write `and` for &.",
    ast.BitOr: "write `or` for |.",
    ast.Invert: "write `not` for ~.",
    ast.BitXor: "write ** for a power.",
    ast.FloorDiv: "write / for //.",
    ast.MatMult: "write sum(a * b) for a @ b.",
    ast.IfExp: "write (c) * a + (not c) * b for `a if c else b`.",
    ast.In: "write x == 1 or x == 2 for `x in (1, 2)`.",
    ast.NotIn: "write x != 1 and x != 2 for `x not in (1, 2)`.",
    ast.Is: "write == for `is`.",
    ast.IsNot: "write != for `is not`.",
    ast.GeneratorExp: "arithmetic works on whole arrays, as in sum(abs(action)).",
    ast.ListComp: "arithmetic works on whole arrays, as in sum(abs(action)).",
}
_MISSPELLINGS = {
    "&&": "write `and` for &&.",
    r"\|\|": "write `or` for ||.",
    "!(?!=)": "write `not` for !.",
    "=>|=<|≥|≤": "write >= or <=.",
    "(?<![<>=!])=(?!=)": "write == to compare.",
    r"\b(AND|OR|NOT)\b": "write and, or and not in small letters.",
}
# The value of an info key that this step lacks.
_ABSENT = object()


class _Term(NamedTuple):
    value: Callable[[Mapping[str, Any], Any], Any]  # of the step's inputs by name, and xp
    constant: bool = False


class Expression:
    """A cost function. It computes with `xp`, so it can be traced by JAX too.

    On a step whose info lacks a key, each part that reads nothing but such keys and numbers is 0. So `quality < 0.9`
    costs nothing until there is a quality, and `fuel + 10 * crash` is then the fuel. With `zeros`, a missing key is
    itself 0 instead. That is the default on an episode's last step, in an expression that asks whether it is the last.

    `refused` are functions that may not be applied to a single number, where the user must mean them to span the steps.
    """

    def __init__(self, text: str, refused: tuple[str, ...] = ()) -> None:
        self._refused = refused
        if len(text) > LONGEST:
            raise TetherError(f"a cost expression may have {LONGEST} characters; {text[:30]!r}... has {len(text)}.")
        self.text = " ".join(text.split())
        try:
            tree = ast.parse(self.text, mode="eval")
        except (SyntaxError, ValueError) as error:
            for pattern, cure in _MISSPELLINGS.items():
                if found := re.search(pattern, self.text):
                    self._refuse(found.start(), f"this is not allowed: {cure}")
            offset = getattr(error, "offset", None) or len(self.text) + 1
            self._refuse(offset - 1, f"it is not a whole expression. {_GRAMMAR}")
        self._inputs: set[str] = set()
        self._keys: dict[str, ast.expr] = {}
        self._term = self._number(tree.body, 0)
        indexed = {ast.dump(node.value) for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
        self._zeros = {key: 0.0 for key, node in self._keys.items() if ast.dump(node) not in indexed}
        self.further = tuple(name for name in FURTHER if name in self._inputs)
        self.keys, self.reads_obs = tuple(self._keys), "obs" in self._inputs

    def __call__(
        self,
        obs: Any,
        action: Any,
        info: Mapping,
        xp: Any = np,
        zeros: bool | None = None,
        absent: float = 0.0,
        **further: Any,
    ) -> Any:
        """`absent` is the result where the whole expression reads nothing but missing keys."""
        if zeros is None:
            zeros = xp is np and bool(further.get("terminated") or further.get("truncated"))
        if zeros:
            info = ChainMap(info, self._zeros)  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            value = self._term.value({"obs": obs, "action": action, "info": info, **further}, xp)
        if value is _ABSENT:
            return absent
        if value.size != 1:
            self._refuse(0, "this is not one number. Pick an entry, as in obs[0], or use sum, any, max or norm.")
        return value.reshape(())[()]

    def __reduce__(self) -> tuple:
        return Expression, (self.text, self._refused)

    def __repr__(self) -> str:
        return repr(self.text)

    def refuse_key(self, key: str, known: Sequence[str]) -> NoReturn:
        has = f"only: {', '.join(known)}" if known else "as the info is empty"
        if key == "env":
            self._refuse(self._keys[key], "name an attribute of it, as in env.pressure.")
        hint = did_you_mean(key, [*known, "obs", "action", *FURTHER, "True", "False"])
        self._refuse(self._keys[key], f"there is no {key!r}, {has}.{hint} If it is rare, give it as 0 on other steps.")

    def _refuse(self, at: ast.AST | int, why: str) -> NoReturn:
        # The parser counts bytes.
        column = at if isinstance(at, int) else len(self.text.encode()[: getattr(at, "col_offset", 0)].decode())
        raise TetherError(f"cannot use this cost:\n    {self.text}\n    {' ' * column}^\n{why[0].upper()}{why[1:]}")

    def _number(self, node: ast.expr, depth: int) -> _Term:
        """A term whose value is an array of floats."""
        term = self._read(node, depth)
        if not isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
            return term

        def convert(inputs: Mapping[str, Any], xp: Any) -> Any:
            value = term.value(inputs, xp)
            if isinstance(value, float):
                return np.float64(value)
            if value is _ABSENT:
                return value
            try:
                if not isinstance(value, Mapping | str | None) and (array := xp.asarray(value, float)).size:
                    return array
            except (TypeError, ValueError):
                pass
            self._refuse(node, f"this is not one number, nor an array of them, but {value!r:.60}. Pick an entry.")

        return _Term(convert)

    def _read(self, node: ast.expr, depth: int) -> _Term:
        if depth > DEEPEST:
            self._refuse(node, f"it is nested more than {DEEPEST} deep.")
        number, apply = functools.partial(self._number, depth=depth + 1), functools.partial(self._apply, node)
        match node:
            case ast.Constant(value=int() | float() as given) if abs(given) < 1e300:
                constant = np.float64(given)
                return _Term(lambda inputs, xp: constant, constant=True)
            case ast.Name(id="obs" | "action" | "info" as name):
                self._inputs.add(name)
                return _Term(lambda inputs, xp: inputs[name])
            case ast.Name(id=name) if name in FURTHER and name != "env":
                self._inputs.add(name)
                return _Term(lambda inputs, xp: inputs["info"][name] if name in inputs["info"] else inputs[name])
            case ast.Name(id=key) | ast.Subscript(value=ast.Name(id="info"), slice=ast.Constant(value=str() as key)):
                self._keys.setdefault(key, node)
                return _Term(lambda inputs, xp: inputs["info"].get(key, _ABSENT))
            case ast.Subscript():
                return self._entry(node, self._read(node.value, depth + 1))
            case ast.Attribute():
                return self._attribute(node, depth)
            case ast.List(elts=[_, *_] as items) | ast.Tuple(elts=[_, *_] as items) if depth:
                return apply(join, list(map(number, items)))
            case ast.UnaryOp(op=op, operand=operand):
                return apply(self._operator(node, op), [number(operand)])
            case ast.BinOp(left=left, op=op, right=right):
                return apply(self._operator(node, op), [number(left), number(right)])
            case ast.BoolOp(op=op, values=values):
                return functools.reduce(lambda *pair: apply(OPERATORS[type(op)], pair), map(number, values))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                tests, sides = [self._operator(node, op) for op in ops], [number(side) for side in (left, *rest)]
                holds = [apply(test, sides[place : place + 2]) for place, test in enumerate(tests)]
                return functools.reduce(lambda *pair: apply(OPERATORS[ast.Mult], pair), holds)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
                function = FUNCTIONS[name]
                if not arguments or not (function.of_one if len(arguments) == 1 else function.of_two):
                    takes = "one argument" if function.of_one else "two or more arguments"
                    self._refuse(
                        node, f"{name} takes {takes}, as in {name}({'[x, y]' if function.of_one else 'x, y'})."
                    )
                if name in self._refused and len(arguments) == 1:
                    return apply(functools.partial(self._reduce, node, name), [number(arguments[0])])
                return apply(function.apply, list(map(number, arguments)))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                known = f"Write {name}(x), with no prefix or keywords." if name in FUNCTIONS else _GRAMMAR
                self._refuse(node, f"this call is not allowed.{did_you_mean(name, FUNCTIONS.keys() - {name})} {known}")
        cure = f": {_INSTEAD[type(node)]}" if type(node) in _INSTEAD else f". {_GRAMMAR}"
        self._refuse(node, f"this is not allowed{cure}")

    def _reduce(self, node: ast.Call, name: str, xp: Any, array: Any) -> Any:
        if array.ndim == 0:
            self._refuse(
                node,
                f"an expression sees one step, and its values are summed over the episode, so {name} of one number "
                f"does not span the episode. Write {ast.unparse(node.args[0])} alone. To limit its worst step, give "
                'the limit of="peak", as in --limit NAME=3.5/peak.',
            )
        return FUNCTIONS[name].apply(xp, array)

    def _operator(self, node: ast.expr, op: ast.AST) -> Operation:
        if type(op) not in OPERATORS:
            self._refuse(node, f"this is not allowed: {_INSTEAD.get(type(op), _GRAMMAR)}")
        return OPERATORS[type(op)]

    def _apply(self, node: ast.expr, operation: Operation, terms: Sequence[_Term]) -> _Term:
        varying = sum(not term.constant for term in terms)

        def value(inputs: Mapping[str, Any], xp: Any) -> Any:
            values = [term.value(inputs, xp) for term in terms]
            if absent := sum(x is _ABSENT for x in values):
                if absent == varying:
                    return _ABSENT
                values = [np.float64(0) if x is _ABSENT else x for x in values]
            try:
                return operation(xp, *values)
            except (TypeError, ValueError):
                shapes = " and ".join(str(x.shape) for x in values)
                self._refuse(node, f"arrays of shapes {shapes} do not fit together. Take slices of one length.")

        return _Term(value, constant=not varying)

    def _attribute(self, node: ast.Attribute, depth: int) -> _Term:
        root: ast.expr = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if not (isinstance(root, ast.Name) and root.id == "env"):
            self._refuse(node, f'this is not allowed: only env has attributes. For a key, write ["{node.attr}"].')
        if node.attr.startswith("_"):
            self._refuse(node, f"this is not allowed: {node.attr} is private. Put its value in the step's info.")
        self._inputs.add("env")
        owner = _Term(lambda inputs, xp: inputs["env"]) if node.value is root else self._read(node.value, depth + 1)

        def value(inputs: Mapping[str, Any], xp: Any) -> Any:
            holder = owner.value(inputs, xp)
            try:
                return getattr(holder, node.attr)
            except AttributeError:
                has = [name for name in dir(getattr(holder, "unwrapped", holder)) if not name.startswith("_")]
                self._refuse(node, f"there is no attribute {node.attr!r}.{did_you_mean(node.attr, has)}")

        return _Term(value)

    def _index(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | str() as key):
                return key
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as index)):
                return -index
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self._index(part) for part in (lower, upper, step)))
            case ast.Tuple(elts=axes):
                return tuple(map(self._index, axes))
        self._refuse(node, "an index must be a whole number, a slice such as 1:3, or a quoted key.")

    def _entry(self, node: ast.Subscript, owner: _Term) -> _Term:
        key = self._index(node.slice)

        def value(inputs: Mapping[str, Any], xp: Any) -> Any:
            holder = owner.value(inputs, xp)
            if holder is _ABSENT:
                return holder
            if isinstance(holder, Mapping) and isinstance(key, int | str):
                if key not in holder:
                    has = [str(name) for name in holder]
                    self._refuse(node, f"there is no {key!r}, only: {', '.join(has)}.{did_you_mean(str(key), has)}")
                return holder[key]
            try:
                # JAX would clamp an index that is out of range, so it is tried on NumPy first.
                if xp is not np and hasattr(holder, "shape"):
                    np.empty(holder.shape, bool)[key]
                return holder[key]
            except (LookupError, TypeError, ValueError):
                if isinstance(key, int) and hasattr(holder, "__len__") and getattr(holder, "ndim", 1) != 0:
                    self._refuse(node, f"index {key} is out of range: there are {len(holder)} entries.")
                self._refuse(node, f"this cannot be indexed by {ast.unparse(node.slice)}.")

        return _Term(value, owner.constant)
