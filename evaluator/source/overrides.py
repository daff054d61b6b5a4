"""`--set NAME=VALUE`: write a value into each module-level assignment of a name, so that derived constants follow."""

import ast
from typing import Any

from evaluator.errors import UsageError
from evaluator.source.axes import PREFIX, with_axes
from evaluator.source.constants import (
    Assignment,
    assigned,
    assignments,
    constants,
    own_value,
    unknown_constant,
    value_of,
)

__all__ = ["apply_overrides", "constants", "value_of"]


def apply_overrides(text: str, overrides: dict[str, Any]) -> str:
    ranges = {name.removeprefix(PREFIX): value for name, value in overrides.items() if name.startswith(PREFIX)}
    for name, value in overrides.items():
        if not name.startswith(PREFIX):
            text = _set(text, name, value)
    return with_axes(text, ranges) if ranges else text


def _set(text: str, name: str, value: Any) -> str:
    if fault := unknown_constant(text, name):
        raise UsageError(f"--set {name}{' changes nothing' if 'never reads' in fault else ''}: {fault}")
    lines = [line.encode() for line in text.split("\n")]  # the parser counts columns in bytes
    for statement in reversed(list(assignments(ast.parse(text)))):
        if name in assigned(statement):
            _rewrite(lines, statement, name, _literal(value, isinstance(own_value(statement, name), ast.List)))
    return b"\n".join(lines).decode()


def _rewrite(lines: list[bytes], statement: Assignment, name: str, literal: str) -> None:
    value = own_value(statement, name)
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
        return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    return repr(value)
