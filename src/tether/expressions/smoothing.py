"""Gives a gradient to an expression that has conditions in it, such as `level > 2.2`, whose own gradient is zero.

Each inequality has a difference, such as `level - 2.2`. The caller divides that by its usual spread, so that it has no
unit. A condition's margin is then the least of its parts' margins through `and`, and the greatest through `or`.
The condition keeps its exact value, and takes the gradient of a sigmoid of its margin (a straight-through estimator).
"""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tether.expressions.expression import Expression
from tether.expressions.margins import margin_text

# An inequality cannot stand for a test such as `mode == 1`. Its margin is this far from zero, on one side or the other.
_CERTAIN = 100


class Smoothed(NamedTuple):
    value: Array  # exact, with a smooth gradient
    margin: Array | None  # positive exactly where the value is. It is None unless the value can never be negative
    differences: list[Array]  # before they were scaled. Of an array, this has the largest entry


class SmoothExpression:
    """An expression in which each name of `definitions` is replaced by its own text, so that its conditions show."""

    def __init__(self, text: str, definitions: Mapping[str, str]) -> None:
        self._differences: list[Expression] = []
        self._conditions: list[Expression] = []
        tree = _Inliner(definitions).visit(ast.parse(text, mode="eval").body)
        self._margin = self._margin_of(tree) if margin_text(_as_inequalities(tree)) else None
        self._value = _expression(ast.unparse(self._with_named_conditions(tree)))

    @property
    def num_differences(self) -> int:
        return len(self._differences)

    @property
    def keys(self) -> set[str]:
        return {key for part in (self._value, *self._differences) for key in part.keys}

    def __call__(self, inputs: Mapping[str, Any], scales: Array, width: Array) -> Smoothed:
        """`scales` has the spread of each difference, and `width` is that of the sigmoid, in units of the margin."""
        differences = [difference.array(inputs, jnp) for difference in self._differences]
        info = {**inputs["info"], **{f"difference {i}": part / scales[i] for i, part in enumerate(differences)}}
        inputs = {**inputs, "info": info}
        for index, condition in enumerate(self._conditions):
            margin = condition.array(inputs, jnp)
            soft = jax.nn.sigmoid(margin / width)
            info[f"condition {index}"] = (margin > 0) + soft - jax.lax.stop_gradient(soft)
        return Smoothed(
            value=jnp.reshape(self._value.array(inputs, jnp), ()),
            margin=jnp.max(self._margin.array(inputs, jnp)) if self._margin else None,
            differences=[jnp.max(part) for part in differences],
        )

    def _margin_of(self, node: ast.expr) -> Expression:
        text = margin_text(_as_inequalities(node), self._named_difference)
        assert text
        return _expression(text)

    def _named_difference(self, node: ast.expr) -> str:
        text = ast.unparse(node)
        if isinstance(node, ast.BinOp) and isinstance(node.left, _Test):
            return f"{_CERTAIN} * (2 * ({ast.unparse(node.left.operand)} != 0) - 1)"
        texts = [difference.text for difference in self._differences]
        if text not in texts:
            self._differences.append(_expression(text))
            texts.append(text)
        return f'info["difference {texts.index(text)}"]'

    def _with_named_conditions(self, node: ast.expr) -> ast.expr:
        if _is_condition(node):
            self._conditions.append(self._margin_of(node))
            return ast.parse(f'info["condition {len(self._conditions) - 1}"]', mode="eval").body
        fields = dict(ast.iter_fields(node))
        for name, field in fields.items():
            if isinstance(field, ast.expr):
                fields[name] = self._with_named_conditions(field)
            elif isinstance(field, list):
                fields[name] = [self._with_named_conditions(item) for item in field]
        return type(node)(**fields)


class _Test(ast.UnaryOp):
    """Marks an operand of `and`, `or` or `not` that is no inequality, and counts only as zero or not."""


def _expression(text: str) -> Expression:
    return Expression(text, max_length=None)


def _is_condition(node: ast.expr) -> bool:
    """Whether the node is 0 or 1, and has an inequality in it."""
    match node:
        case ast.Compare():
            return margin_text(node) is not None
        case ast.BoolOp(values=operands):
            return all(isinstance(part, ast.Compare) or _is_condition(part) for part in operands)
        case ast.UnaryOp(op=ast.Not(), operand=operand) | ast.Call(func=ast.Name(id="any" | "all"), args=[operand]):
            return _is_condition(operand)
    return False


def _as_inequalities(node: ast.expr) -> ast.expr:
    """Within `and` and `or`, write each operand that has no margin as an inequality on a `_Test`."""
    match node:
        case ast.BoolOp(op=operator, values=operands):
            parts = [_as_inequalities(part) for part in operands]
            tests = [ast.Compare(_Test(ast.UAdd(), part), [ast.Gt()], [ast.Constant(0)]) for part in parts]
            return ast.BoolOp(operator, [part if margin_text(part) else tests[i] for i, part in enumerate(parts)])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ast.UnaryOp(ast.Not(), _as_inequalities(operand))
        case ast.Call(func=ast.Name(id="any" | "all") as function, args=[operand]):
            return ast.Call(function, [_as_inequalities(operand)], [])
    return node


class _Inliner(ast.NodeTransformer):
    def __init__(self, definitions: Mapping[str, str]) -> None:
        self._definitions = definitions

    def visit_Call(self, node: ast.Call) -> ast.Call:
        """An output may have the name of a function, such as `norm`."""
        return ast.Call(node.func, [self.visit(argument) for argument in node.args], [])

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._defined(node.id) or node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match node:
            case ast.Subscript(value=ast.Name(id="info"), slice=ast.Constant(value=str() as key)):
                return self._defined(key) or node
        return self.generic_visit(node)

    def _defined(self, name: str) -> ast.expr | None:
        text = self._definitions.get(name)
        return self.visit(ast.parse(text, mode="eval").body) if text else None
