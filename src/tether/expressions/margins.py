"""Rewrites a condition as its margin: a number that is positive when the condition holds, and says how near it is."""

import ast
from typing import NamedTuple

from tether.expressions.expression import Expression


def margin_of(expression: Expression) -> Expression | None:
    """The margin of `level > 2.2` is `level - 2.2`. None if the expression is not made of inequalities."""
    text = _margin(ast.parse(expression.text, mode="eval").body)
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


def _margin(node: ast.expr) -> str | None:
    match node:
        case ast.Compare(left=left, ops=operators, comparators=others):
            pairs = zip(operators, [left, *others], others, strict=False)
            return _joined("min", [_difference(*pair) for pair in pairs])
        case ast.BoolOp(op=operator, values=operands):
            return _joined("min" if isinstance(operator, ast.And) else "max", [_margin(part) for part in operands])
        case ast.UnaryOp(op=ast.Not(), operand=operand) if _margin(operand):
            return f"-({_margin(operand)})"
        case ast.Call(func=ast.Name(id="any" | "all" as name), args=[operand]) if _margin(operand):
            return f"{'max' if name == 'any' else 'min'}({_margin(operand)})"
        case ast.Call(func=ast.Name(id="max"), args=[excess, ast.Constant(value=0)] | [ast.Constant(value=0), excess]):
            return ast.unparse(excess)
    return None


def _difference(operator: ast.cmpop, left: ast.expr, right: ast.expr) -> str | None:
    if isinstance(operator, ast.Gt | ast.GtE):
        return ast.unparse(ast.BinOp(left, ast.Sub(), right))
    if isinstance(operator, ast.Lt | ast.LtE):
        return ast.unparse(ast.BinOp(right, ast.Sub(), left))
    return None


def _joined(function: str, margins: list[str | None]) -> str | None:
    if None in margins:
        return None
    return margins[0] if len(margins) == 1 else f"{function}({', '.join(map(str, margins))})"
