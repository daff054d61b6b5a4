"""A problem's axes: the constants that vary at run time, each with an inclusive range.

    AXES = {"batch_size": (1, 256), "size": (7, 112)}

`--axis NAME=LOW..HIGH` travels as the override `AXES.NAME`, so whatever keeps a problem's overrides keeps it too.
"""

import ast
import re
from typing import Any

from evaluator.errors import ProblemError, UsageError
from evaluator.source.constants import constants, unknown_constant
from evaluator.source.static import parse

Axes = dict[str, tuple[int, int]]
Values = dict[str, int]  # one size: a value for each axis

PREFIX = "AXES."
_FORM = 'AXES must be a literal dictionary from constants to inclusive ranges, such as {"batch_size": (1, 256)}'


def axes_of(source: str) -> Axes:
    """Empty for a problem that has one size."""
    if (declaration := _declaration(source)) is None:
        return {}
    axes = {}
    for name, ends in _literal(declaration).items():
        if fault := unknown_constant(source, name):
            raise ProblemError(f"AXES names {name!r}, but {fault}")
        try:
            axes[name] = parse_range(ends)
        except ValueError as error:
            raise ProblemError(f"AXES gives {name} the range {ends!r}: {error}.") from None
    return axes


def parse_range(given: Any) -> tuple[int, int]:
    """From "LOW..HIGH" or a pair. Raises ValueError."""
    if isinstance(given, str) and (match := re.fullmatch(r"\s*(-?\d+)\s*\.\.\s*(-?\d+)\s*", given)):
        given = int(match[1]), int(match[2])
    if not isinstance(given, tuple | list) or len(given) != 2 or any(type(end) is not int for end in given):
        raise ValueError("a range is two whole numbers, such as 1..256")
    low, high = given
    if not 0 <= low <= high:
        raise ValueError("a range runs from a low end that is not negative up to a high end")
    return low, high


def as_overrides(axes: Axes) -> dict[str, str]:
    return {PREFIX + name: f"{low}..{high}" for name, (low, high) in axes.items()}


def describe_axes(axes: Axes) -> str:
    return ", ".join(f"{name} {low}..{high}" for name, (low, high) in axes.items())


def describe_size(values: Values) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def with_axes(text: str, ranges: dict[str, Any]) -> str:
    """The text with these ranges added to its declaration. Every line keeps its number."""
    declaration = _declaration(text)
    if declaration is None and "AXES" in constants(text):
        raise UsageError("--axis needs the name AXES, which this problem uses for something else. Rename it.")
    axes = _literal(declaration) if declaration else {}
    for name in sorted(ranges):  # the order in which they were typed must not change the digest
        if name not in constants(text):
            raise UsageError(f"--axis {name}: {unknown_constant(text, name)}")
        try:
            axes[name] = parse_range(ranges[name])
        except ValueError as error:
            raise UsageError(f"--axis {name}={ranges[name]}: {error}.") from None
    literal = "{" + ", ".join(f'"{name}": {ends!r}' for name, ends in axes.items())
    if declaration is None:
        return f"{text.rstrip()}\n\n\nAXES = {literal}}}\n"
    assert declaration.end_lineno
    lines = [line.encode() for line in text.split("\n")]  # the parser counts columns in bytes
    first, last = declaration.lineno - 1, declaration.end_lineno - 1
    new = f"{literal}{chr(10) * (last - first)}}}".encode()
    lines[first : last + 1] = [lines[first][: declaration.col_offset] + new + lines[last][declaration.end_col_offset :]]
    return b"\n".join(lines).decode()


def _declaration(source: str) -> ast.expr | None:
    """The value of the last `AXES = ...`, unless the problem uses the name for something else, as in `sum(AXES)`."""
    if "AXES" not in source:
        return None
    values = [
        statement.value
        for statement in parse(source).body
        if (isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "AXES")
        or (isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) == "AXES")
    ]
    if not (last := values[-1] if values else None):
        return None
    has_pairs = isinstance(last, ast.Dict) and all(isinstance(ends, ast.Tuple | ast.List) for ends in last.values)
    return last if has_pairs or "AXES" not in constants(source) else None


def _literal(declaration: ast.expr) -> dict[str, Any]:
    try:
        value = ast.literal_eval(declaration)
    except (ValueError, TypeError):
        value = None
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise ProblemError(f"{_FORM} (line {declaration.lineno}).")
    return value
