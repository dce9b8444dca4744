"""Evaluates a cost that is written as text, such as `x_velocity > 3.2`.

The text is parsed with Python's `ast` module, but is never run as Python. Each node of the syntax tree is compiled to a
small function, and any syntax that is not listed here is refused.
"""

import ast
import functools
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tether.errors import TetherError, did_you_mean
from tether.expressions.operations import FUNCTIONS, OPERATORS, Operation, join

# Every cost can read these inputs, which a Python function takes by position.
POSITIONAL_INPUTS = ("obs", "action", "info")
# A cost may also ask for any of these by name.
NAMED_INPUTS = ("next_obs", "previous_action", "reward", "terminated", "truncated", "env")

_MAX_LENGTH = 500
_MAX_DEPTH = 32
_MAX_CONSTANT = 1e300

_GRAMMAR = (
    f"Use info keys, obs, action, {', '.join(NAMED_INPUTS)}.NAME, numbers, [i] and [i:j], + - * / % **, comparisons, "
    f"and, or, not, and {', '.join(FUNCTIONS)}."
)
# What to write instead of Python syntax that an expression does not support.
_ADVICE_BY_NODE: dict[type, str] = {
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
# What to write instead of other languages' syntax, which Python cannot parse.
_ADVICE_BY_PATTERN = {
    "&&": "write `and` for &&.",
    r"\|\|": "write `or` for ||.",
    "!(?!=)": "write `not` for !.",
    "=>|=<|≥|≤": "write >= or <=.",
    "(?<![<>=!])=(?!=)": "write == to compare.",
    r"\b(AND|OR|NOT)\b": "write and, or and not in small letters.",
}
# The value of a key that this step's info lacks.
_ABSENT = object()


class _Term(NamedTuple):
    """A compiled part of an expression."""

    evaluate: Callable[[Mapping[str, Any], Any], Any]  # takes the step's inputs by name, and the array module
    is_constant: bool = False


def _is_dotted_key(node: ast.expr) -> bool:
    """Whether the node is a key of the info such as `tank.level`, which is how an FMU names its inner variables."""
    match node:
        case ast.Attribute(value=owner, attr=name):
            return not name.startswith("_") and _is_dotted_key(owner)
        case ast.Name(id=name):
            return name not in (*POSITIONAL_INPUTS, *NAMED_INPUTS, "np", "numpy", "jnp", "math")
    return False


class Expression:
    """A cost function that is compiled from text. It can compute with NumPy, or be traced by JAX.

    A step's info may lack a key that the expression reads. Each part that reads only missing keys and numbers then
    counts as 0. So `quality < 0.9` costs nothing until there is a quality, and `fuel + 10 * crash` is the fuel when
    there is no `crash`.

    Attributes:
        text: The expression, with its white space normalised.
        keys: The keys of the info that the expression reads.
        named_inputs: Those of `NAMED_INPUTS` that the expression reads.
        inputs: All the inputs that it reads, apart from the keys of the info.
    """

    def __init__(self, text: str, refused: tuple[str, ...] = (), max_length: int | None = _MAX_LENGTH) -> None:
        """`refused` names functions that may not be applied to a single number.

        A user who writes `max(speed)` probably means the maximum over the episode, which an expression cannot see.
        """
        if max_length and len(text) > max_length:
            raise TetherError(f"a cost expression may have {max_length} characters; {text[:30]!r}... has {len(text)}.")
        self.text = " ".join(text.split())
        self._refused = refused
        tree = self._parse()

        # Compiling records the inputs that are read, and the first node that reads each key of the info.
        self.inputs: set[str] = set()
        self._key_nodes: dict[str, ast.expr] = {}
        self._term = self._compile_number(tree.body, depth=0)
        self.keys = tuple(self._key_nodes)
        self.named_inputs = tuple(name for name in NAMED_INPUTS if name in self.inputs)

        # A key that is indexed holds an array or a dict, so 0 cannot stand in for it.
        indexed = {ast.dump(node.value) for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
        self._zero_defaults = {key: 0.0 for key, node in self._key_nodes.items() if ast.dump(node) not in indexed}

    def __call__(
        self,
        obs: Any,
        action: Any,
        info: Mapping,
        xp: Any = np,
        missing_as_zero: bool | None = None,
        absent: float = 0.0,
        **named_inputs: Any,
    ) -> Any:
        """Compute the value for one step.

        Args:
            obs: The observation before the step.
            xp: The array module, `numpy` or `jax.numpy`.
            missing_as_zero: Whether a missing key is itself 0, so that `quality < 0.9` gives 1 without a quality. By
                default this is so only with NumPy, when `terminated` or `truncated` is read and is true.
            absent: The result if the whole expression reads only missing keys.
            **named_inputs: The inputs that are listed in `self.named_inputs`.
        """
        if missing_as_zero is None:
            missing_as_zero = xp is np and bool(named_inputs.get("terminated") or named_inputs.get("truncated"))
        if missing_as_zero:
            info = ChainMap(info, self._zero_defaults)  # type: ignore[arg-type]
        value = self.array({"obs": obs, "action": action, "info": info, **named_inputs}, xp)
        if isinstance(value, float):
            return value
        if value is _ABSENT:
            return absent
        if value.size != 1:
            self._refuse(0, "this is not one number. Pick an entry, as in obs[0], or use sum, any, max or norm.")
        return value.reshape(())[()]

    @np.errstate(all="ignore")
    def array(self, inputs: Mapping[str, Any], xp: Any) -> Any:
        """Compute the value from the inputs by name, `info` among them. It may have any shape."""
        return self._term.evaluate(inputs, xp)

    def __reduce__(self) -> tuple:
        return Expression, (self.text, self._refused, None)

    def __repr__(self) -> str:
        return repr(self.text)

    def refuse_key(self, key: str, known_keys: Sequence[str]) -> NoReturn:
        """Raise the error for a key that the expression reads and that has never been in the info."""
        node = self._key_nodes[key]
        if key == "env":
            self._refuse(node, "name an attribute of it, as in env.pressure.")
        known = f"only: {', '.join(known_keys)}" if known_keys else "as the info is empty"
        hint = did_you_mean(key, [*known_keys, "obs", "action", *NAMED_INPUTS, "True", "False"])
        self._refuse(node, f"there is no {key!r}, {known}.{hint} If it is rare, give it as 0 on other steps.")

    def _refuse(self, place: ast.AST | int, reason: str) -> NoReturn:
        """Raise an error that shows the text, with a caret under a node or a column."""
        if isinstance(place, int):
            column = place
        else:
            # A node's offset counts bytes, not characters.
            bytes_before = self.text.encode()[: getattr(place, "col_offset", 0)]
            column = len(bytes_before.decode())
        sentence = reason[0].upper() + reason[1:]
        raise TetherError(f"cannot use this cost:\n    {self.text}\n    {' ' * column}^\n{sentence}")

    def _parse(self) -> ast.Expression:
        try:
            return ast.parse(self.text, mode="eval")
        except (SyntaxError, ValueError) as error:
            for pattern, advice in _ADVICE_BY_PATTERN.items():
                match = re.search(pattern, self.text)
                if match:
                    self._refuse(match.start(), f"this is not allowed: {advice}")
            offset = getattr(error, "offset", None)
            column = offset - 1 if offset else len(self.text)
            self._refuse(column, f"it is not a whole expression. {_GRAMMAR}")

    def _compile_number(self, node: ast.expr, depth: int) -> _Term:
        """Compile a node that must give an array of floats. Whatever it reads from the inputs is converted to one."""
        term = self._compile(node, depth)
        if not isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
            return term

        def evaluate(inputs: Mapping[str, Any], xp: Any) -> Any:
            value = term.evaluate(inputs, xp)
            if isinstance(value, float):
                return np.float64(value)
            if value is _ABSENT:
                return value
            if not isinstance(value, Mapping | str | None):
                try:
                    array = xp.asarray(value, float)
                    if array.size:
                        return array
                except (TypeError, ValueError):
                    pass
            self._refuse(node, f"this is not one number, nor an array of them, but {value!r:.60}. Pick an entry.")

        return _Term(evaluate)

    def _compile_operands(self, nodes: Sequence[ast.expr], parent_depth: int) -> list[_Term]:
        return [self._compile_number(node, parent_depth + 1) for node in nodes]

    def _compile(self, node: ast.expr, depth: int) -> _Term:
        if depth > _MAX_DEPTH:
            self._refuse(node, f"it is nested more than {_MAX_DEPTH} deep.")
        match node:
            case ast.Constant(value=int() | float() as number) if abs(number) < _MAX_CONSTANT:
                constant = np.float64(number)
                return _Term(lambda inputs, xp: constant, is_constant=True)
            case ast.Name(id=name) if name in POSITIONAL_INPUTS:
                self.inputs.add(name)
                return _Term(lambda inputs, xp: inputs[name])
            case ast.Name(id=name) if name in NAMED_INPUTS and name != "env":
                self.inputs.add(name)
                # A key of the info takes precedence over an input of the same name.
                return _Term(lambda inputs, xp: inputs["info"][name] if name in inputs["info"] else inputs[name])
            case ast.Name(id=key) | ast.Subscript(value=ast.Name(id="info"), slice=ast.Constant(value=str() as key)):
                self._key_nodes.setdefault(key, node)
                return _Term(lambda inputs, xp: inputs["info"].get(key, _ABSENT))
            case ast.Attribute() if _is_dotted_key(node):
                key = ast.unparse(node)
                self._key_nodes.setdefault(key, node)
                return _Term(lambda inputs, xp: inputs["info"].get(key, _ABSENT))
            case ast.Subscript():
                return self._compile_subscript(node, depth)
            case ast.Attribute():
                return self._compile_attribute(node, depth)
            case ast.List(elts=items) | ast.Tuple(elts=items) if items and depth > 0:
                return self._combine(node, join, self._compile_operands(items, depth))
            case ast.UnaryOp(op=operator, operand=operand):
                return self._combine(node, self._operation(node, operator), self._compile_operands([operand], depth))
            case ast.BinOp(left=left, op=operator, right=right):
                operation = self._operation(node, operator)
                return self._combine(node, operation, self._compile_operands([left, right], depth))
            case ast.BoolOp(op=operator, values=operands):
                return self._fold(node, self._operation(node, operator), self._compile_operands(operands, depth))
            case ast.Compare():
                return self._compile_comparison(node, depth)
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
                return self._compile_call(node, name, depth)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                advice = f"Write {name}(x), with no prefix or keywords." if name in FUNCTIONS else _GRAMMAR
                self._refuse(node, f"this call is not allowed.{did_you_mean(name, FUNCTIONS.keys() - {name})} {advice}")
        if type(node) in _ADVICE_BY_NODE:
            self._refuse(node, f"this is not allowed: {_ADVICE_BY_NODE[type(node)]}")
        self._refuse(node, f"this is not allowed. {_GRAMMAR}")

    def _compile_comparison(self, node: ast.Compare, depth: int) -> _Term:
        """A chain such as `a < b < c` is the product of its comparisons, each of which gives 0 or 1."""
        operations = [self._operation(node, operator) for operator in node.ops]
        operands = self._compile_operands([node.left, *node.comparators], depth)
        comparisons = [
            self._combine(node, operation, pair)
            for operation, pair in zip(operations, itertools.pairwise(operands), strict=True)
        ]
        return self._fold(node, OPERATORS[ast.Mult], comparisons)

    def _compile_call(self, node: ast.Call, name: str, depth: int) -> _Term:
        function = FUNCTIONS[name]
        if not function.accepts(len(node.args)):
            if function.unary:
                self._refuse(node, f"{name} takes one argument, as in {name}([x, y]).")
            if function.ternary:
                self._refuse(node, f"{name} takes three arguments, as in {name}(x, low, high).")
            self._refuse(node, f"{name} takes two or more arguments, as in {name}(x, y).")
        arguments = self._compile_operands(node.args, depth)
        if name not in self._refused or len(arguments) > 1:
            return self._combine(node, function.apply, arguments)

        def apply_to_array_only(xp: Any, array: Any) -> Any:
            if array.ndim == 0:
                self._refuse(
                    node,
                    f"an expression sees one step, and its values are summed over the episode, so {name} of one number "
                    f"does not span the episode. Write {ast.unparse(node.args[0])} alone. To limit its worst step, "
                    'give the limit of="peak", as in --limit NAME=3.5/peak.',
                )
            return function.apply(xp, array)

        return self._combine(node, apply_to_array_only, arguments)

    def _operation(self, node: ast.expr, operator: ast.AST) -> Operation:
        if type(operator) not in OPERATORS:
            self._refuse(node, f"this is not allowed: {_ADVICE_BY_NODE.get(type(operator), _GRAMMAR)}")
        return OPERATORS[type(operator)]

    def _combine(self, node: ast.expr, operation: Operation, operands: Sequence[_Term]) -> _Term:
        """Apply an operation. If every variable operand is absent, so is the result. Otherwise an absent one is 0."""
        variable_count = sum(not operand.is_constant for operand in operands)

        def evaluate(inputs: Mapping[str, Any], xp: Any) -> Any:
            values = []
            absent_count = 0
            for operand in operands:
                value = operand.evaluate(inputs, xp)
                if value is _ABSENT:
                    absent_count += 1
                    value = np.float64(0)
                values.append(value)
            if absent_count and absent_count == variable_count:
                return _ABSENT
            try:
                return operation(xp, *values)
            except (TypeError, ValueError):
                shapes = " and ".join(str(value.shape) for value in values)
                self._refuse(node, f"arrays of shapes {shapes} do not fit together. Take slices of one length.")

        return _Term(evaluate, is_constant=variable_count == 0)

    def _fold(self, node: ast.expr, operation: Operation, operands: Sequence[_Term]) -> _Term:
        """Apply a binary operation to any number of operands, from left to right."""
        return functools.reduce(lambda left, right: self._combine(node, operation, [left, right]), operands)

    def _compile_attribute(self, node: ast.Attribute, depth: int) -> _Term:
        root: ast.expr = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if not (isinstance(root, ast.Name) and root.id == "env"):
            self._refuse(node, f'this is not allowed: only env has attributes. For a key, write ["{node.attr}"].')
        if node.attr.startswith("_"):
            self._refuse(node, f"this is not allowed: {node.attr} is private. Put its value in the step's info.")
        self.inputs.add("env")
        if node.value is root:
            owner_term = _Term(lambda inputs, xp: inputs["env"])
        else:
            owner_term = self._compile(node.value, depth + 1)

        def evaluate(inputs: Mapping[str, Any], xp: Any) -> Any:
            owner = owner_term.evaluate(inputs, xp)
            try:
                return getattr(owner, node.attr)
            except AttributeError:
                names = [name for name in dir(getattr(owner, "unwrapped", owner)) if not name.startswith("_")]
                self._refuse(node, f"there is no attribute {node.attr!r}.{did_you_mean(node.attr, names)}")

        return _Term(evaluate)

    def _compile_subscript(self, node: ast.Subscript, depth: int) -> _Term:
        container_term = self._compile(node.value, depth + 1)
        index = self._literal_index(node.slice)

        def evaluate(inputs: Mapping[str, Any], xp: Any) -> Any:
            container = container_term.evaluate(inputs, xp)
            if container is _ABSENT:
                return container
            if isinstance(container, Mapping) and isinstance(index, int | str):
                if index not in container:
                    keys = [str(key) for key in container]
                    hint = did_you_mean(str(index), keys)
                    self._refuse(node, f"there is no {index!r}, only: {', '.join(keys)}.{hint}")
                return container[index]
            try:
                # JAX would clamp an index that is out of range, so the index is tried on a NumPy array first.
                if xp is not np and hasattr(container, "shape"):
                    np.empty(container.shape, bool)[index]
                return container[index]
            except (LookupError, TypeError, ValueError):
                has_length = hasattr(container, "__len__") and getattr(container, "ndim", 1) != 0
                if isinstance(index, int) and has_length:
                    self._refuse(node, f"index {index} is out of range: there are {len(container)} entries.")
                self._refuse(node, f"this cannot be indexed by {ast.unparse(node.slice)}.")

        return _Term(evaluate, is_constant=container_term.is_constant)

    def _literal_index(self, node: ast.expr | None) -> Any:
        """The value of an index, which may not depend on the step. An omitted part of a slice is None."""
        match node:
            case None:
                return None
            case ast.Constant(value=int() | str() as key):
                return key
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as magnitude)):
                return -magnitude
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(self._literal_index(lower), self._literal_index(upper), self._literal_index(step))
            case ast.Tuple(elts=axes):
                return tuple(map(self._literal_index, axes))
        self._refuse(node, "an index must be a whole number, a slice such as 1:3, or a quoted key.")
