"""Arithmetic and comparisons over axes, as in a definition's constraints. Importing runs none of its code."""

import ast
import operator
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from evaluator.source.static import parse


def _power(base: int, exponent: int) -> int:
    if abs(exponent) > 64:
        raise ValueError("the power is too large")
    return base**exponent


_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_FUNCTIONS: dict[str, Any] = {"max": max, "min": min, "int": int}


def expression(text: str) -> ast.expr | None:
    """None for anything but one expression."""
    try:
        body = parse(text.strip()).body
    except SyntaxError:
        return None
    return body[0].value if len(body) == 1 and isinstance(body[0], ast.Expr) else None


def names_in(node: ast.expr) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)} - _FUNCTIONS.keys()


def evaluate(node: ast.expr, values: Mapping[str, int]) -> Any:
    """Raises ValueError where the expression is more than arithmetic on these values."""
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.Name(name) if name in values:
            return values[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand, values)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            try:
                return _OPERATORS[type(op)](evaluate(left, values), evaluate(right, values))
            except ArithmeticError as error:
                raise ValueError(error) from None
        case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
            pairs = pairwise(evaluate(side, values) for side in (left, *others))
            return all(_OPERATORS[type(op)](*pair) for op, pair in zip(ops, pairs, strict=True))
        case ast.BoolOp(op, parts):
            return (all if isinstance(op, ast.And) else any)(evaluate(part, values) for part in parts)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS and (name == "int") == (len(arguments) == 1):
            return _FUNCTIONS[name](*(evaluate(argument, values) for argument in arguments))
    raise ValueError(f"`{ast.unparse(node)}` is not arithmetic on the axes")


def spelled(node: ast.expr, names: Mapping[str, str]) -> str:
    """Its code, with each axis under its name in the problem."""
    copy = ast.parse(ast.unparse(node), mode="eval")
    for inner in ast.walk(copy):
        if isinstance(inner, ast.Name):
            inner.id = names.get(inner.id, inner.id)
    return ast.unparse(copy)
