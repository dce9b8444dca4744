"""Rewrites a condition as its margin: a number that is positive when the condition holds, and says how near it is."""

import ast
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tether.expressions.expression import Expression


def margin_of(expression: Expression) -> Expression | None:
    """The margin of `level > 2.2` is `level - 2.2`. None if the expression is not made of inequalities."""
    text = margin_text(ast.parse(expression.text, mode="eval").body)
    return Expression(f"max({text})", max_length=None) if text else None


class Threshold(NamedTuple):
    """A condition such as `level > 2.2`. Its margin is `sign * (quantity - value)`."""

    quantity: str
    sign: int
    value: float


def threshold_of(expression: Expression) -> Threshold | None:
    """None unless the expression compares one quantity with a number."""
    match ast.parse(expression.text, mode="eval").body:
        case ast.Compare(left=left, ops=[ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE() as operator], comparators=[right]):
            sign = 1 if isinstance(operator, ast.Gt | ast.GtE) else -1
            for quantity, other, direction in ((left, right, sign), (right, left, -sign)):
                match other:
                    case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                        return Threshold(ast.unparse(quantity), direction, float(ast.literal_eval(other)))
    return None


def margin_text(node: ast.expr, written: Callable[[ast.expr], str] = ast.unparse) -> str | None:
    """The margin of a condition, or of a cost that is never negative. `written` gives the text of each difference."""

    def joined(function: str, parts: Sequence[ast.expr]) -> str | None:
        return _joined(function, [margin_text(part, written) for part in parts])

    match node:
        case ast.Compare(left=left, ops=operators, comparators=others):
            differences = [_difference(*pair) for pair in zip(operators, [left, *others], others, strict=False)]
            return _joined("min", [written(difference) if difference else None for difference in differences])
        case ast.BoolOp(op=operator, values=operands):
            return joined("min" if isinstance(operator, ast.And) else "max", operands)
        case ast.UnaryOp(op=ast.Not(), operand=operand) if margin_text(operand):
            return f"-({margin_text(operand, written)})"
        case ast.Call(func=ast.Name(id="any" | "all" | "sum" as name), args=[operand]) if margin_text(operand):
            return f"{'min' if name == 'all' else 'max'}({margin_text(operand, written)})"
        case ast.Call(func=ast.Name(id="max"), args=[excess, ast.Constant(value=0)] | [ast.Constant(value=0), excess]):
            return written(excess)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return joined("max", [left, right])
        case (
            ast.BinOp(left=part, op=ast.Mult() | ast.Div() | ast.Pow(), right=ast.Constant(value=number))
            | ast.BinOp(left=ast.Constant(value=number), op=ast.Mult(), right=part)
        ) if number:
            return margin_text(part, written)
    return None


def _difference(operator: ast.cmpop, left: ast.expr, right: ast.expr) -> ast.expr | None:
    if isinstance(operator, ast.Gt | ast.GtE):
        return ast.BinOp(left, ast.Sub(), right)
    if isinstance(operator, ast.Lt | ast.LtE):
        return ast.BinOp(right, ast.Sub(), left)
    return None


def _joined(function: str, margins: list[str | None]) -> str | None:
    if None in margins:
        return None
    return margins[0] if len(margins) == 1 else f"{function}({', '.join(map(str, margins))})"
