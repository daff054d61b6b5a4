"""`--set NAME=VALUE`: write a value into each module-level assignment of a name, so that derived constants follow."""

import ast
import difflib
import operator
import symtable
from collections.abc import Iterator
from typing import Any

from evaluator.errors import UsageError
from evaluator.source.static import globals_read

_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign
_ARITHMETIC: dict[type, Any] = {
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.LShift: operator.lshift,
}


def apply_overrides(text: str, overrides: dict[str, Any]) -> str:
    for name, value in overrides.items():
        _check_settable(text, name)
        lines = [line.encode() for line in text.split("\n")]  # the parser counts columns in bytes
        for statement in reversed(list(_assignments(ast.parse(text)))):
            if name in _assigned(statement):
                _rewrite(lines, statement, name, _literal(value, isinstance(_own_value(statement, name), ast.List)))
        text = b"\n".join(lines).decode()
    return text


def constants(text: str) -> set[str]:
    """The names that can be set: assigned at module level, and read somewhere."""
    return _names(text) & globals_read(symtable.symtable(text, "problem", "exec"))


def value_of(text: str, name: str) -> Any:
    """The number that a constant is last given, where literals and arithmetic show it. Otherwise None."""
    statements = [statement for statement in _assignments(ast.parse(text)) if name in _assigned(statement)]
    last = statements[-1] if statements else None
    value = None if last is None or isinstance(last, ast.AugAssign) else _own_value(last, name) or last.value
    return _number(value)


def _number(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _number(node.left), _number(node.right)
        return _ARITHMETIC[type(node.op)](left, right) if left and right else None
    return None


def _check_settable(text: str, name: str) -> None:
    known = constants(text)
    if name in known:
        return
    if name in _names(text):
        raise UsageError(f"--set {name} changes nothing: the problem assigns it but never reads it.")
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Its constants are: {', '.join(sorted(known)) or 'none'}."
    raise UsageError(f"--set {name}: the problem has no module-level constant of that name. {hint}")


def _names(text: str) -> set[str]:
    return {name for statement in _assignments(ast.parse(text)) for name in _assigned(statement)}


def _assignments(node: ast.AST) -> Iterator[_Assignment]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Assignment):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _assignments(child)


def _targets(statement: _Assignment) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _assigned(statement: _Assignment) -> set[str]:
    nodes = (node for target in _targets(statement) for node in ast.walk(target))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _own_value(statement: _Assignment, name: str) -> ast.expr | None:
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


def _rewrite(lines: list[bytes], statement: _Assignment, name: str, literal: str) -> None:
    value = _own_value(statement, name)
    if value is not None and value.lineno == value.end_lineno:
        row, start, end, new = value.lineno, value.col_offset, value.end_col_offset, literal
    else:  # a second assignment on the same line keeps every line number
        assert statement.end_lineno and statement.end_col_offset
        row, start, end = statement.end_lineno, statement.end_col_offset, statement.end_col_offset
        new = f"; {name} = {literal}"
    lines[row - 1] = lines[row - 1][:start] + new.encode() + lines[row - 1][end:]


def _literal(value: Any, as_list: bool = False) -> str:
    # JSON has no tuples, and a stored override must give the same text as the one that was typed.
    # So a sequence is a list only where it replaces one.
    if isinstance(value, list | tuple) and as_list:
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return repr(value)
