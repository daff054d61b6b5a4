"""A source's module-level constants: their names, where they are assigned, and their values."""

import ast
import difflib
import operator
import symtable
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evaluator.source.static import globals_read

Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign
_ARITHMETIC: dict[type, Any] = {
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.LShift: operator.lshift,
}


def constants(text: str) -> set[str]:
    """The names that can be set: assigned at module level, and read somewhere."""
    return _names(text) & globals_read(symtable.symtable(text, "problem", "exec"))


def unknown_constant(text: str, name: str) -> str:
    """Why this name can't be set, or nothing."""
    if name in (known := constants(text)):
        return ""
    if name in _names(text):
        return "the problem assigns it but never reads it."
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Its constants are: {', '.join(sorted(known)) or 'none'}."
    return f"the problem has no module-level constant of that name. {hint}"


def value_of(text: str, name: str) -> Any:
    """The number that a constant is last given, where literals, other constants and arithmetic show it. Or None."""
    known: dict[str, Any] = {}
    for statement in assignments(ast.parse(text)):
        shared = None if isinstance(statement, ast.AugAssign) else statement.value
        known |= {key: _number(own_value(statement, key) or shared, known) for key in assigned(statement)}
    return known.get(name)


def _number(node: ast.expr | None, known: dict[str, Any]) -> Any:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.Name):
        return known.get(node.id)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _number(node.left, known), _number(node.right, known)
        with suppress(TypeError, ValueError, OverflowError):
            return _ARITHMETIC[type(node.op)](left, right) if left and right else None
    return None


def _names(text: str) -> set[str]:
    return {name for statement in assignments(ast.parse(text)) for name in assigned(statement)}


def assignments(node: ast.AST) -> Iterator[Assignment]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Assignment):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from assignments(child)


def _targets(statement: Assignment) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def assigned(statement: Assignment) -> set[str]:
    nodes = (node for target in _targets(statement) for node in ast.walk(target))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def own_value(statement: Assignment, name: str) -> ast.expr | None:
    """The expression that only this name receives, if there is one."""
    target, *others = _targets(statement)
    if others or isinstance(statement, ast.AugAssign):
        return None
    if isinstance(target, ast.Name):
        return statement.value
    if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
        parts = [*target.elts, *statement.value.elts]
        if not any(isinstance(part, ast.Starred) for part in parts):
            pairs = zip(target.elts, statement.value.elts, strict=False)
            return next((value for part, value in pairs if isinstance(part, ast.Name) and part.id == name), None)
    return None
