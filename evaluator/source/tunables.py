"""A candidate can list values for its module-level constants, and leave the choice to the evaluator:

BLOCK = 128
TUNABLE = {"BLOCK": [64, 128, 256]}
"""

import ast
import itertools
import math
import random
from typing import Any

from evaluator.errors import Failure, UsageError
from evaluator.source.overrides import apply_overrides
from evaluator.source.static import parse

MOST_CHOICES = 12
_FORM = "TUNABLE must be a literal dictionary from the names of module-level constants to lists of values."


def choices(source: str) -> list[dict[str, Any]]:
    """The combinations to try: all of them or, where there are too many, the first and a fixed sample."""
    if (declaration := _declaration(source)) is None:
        return []
    try:
        options = {name: list(values) for name, values in ast.literal_eval(declaration.value).items()}
        apply_overrides(source, {name: values[0] for name, values in options.items()})
    except (ValueError, TypeError, AttributeError, IndexError, UsageError) as error:
        raise Failure(
            "rejected", f"{_FORM} {str(error).replace('--set ', '').replace('problem', 'candidate')}"
        ) from None
    if math.prod(map(len, options.values())) <= MOST_CHOICES:
        picks = list(itertools.product(*options.values()))
    else:
        choose = random.Random(0).choice
        drawn = [tuple(choose(values) for values in options.values()) for _ in range(10 * MOST_CHOICES)]
        picks = list({repr(pick): pick for pick in [tuple(v[0] for v in options.values()), *drawn]}.values())
    return [dict(zip(options, pick, strict=True)) for pick in picks[:MOST_CHOICES] if pick]


def fixed(source: str, constants: dict[str, Any]) -> str:
    """The source with one choice written in and the declaration commented out, so every line keeps its number."""
    if not constants or (declaration := _declaration(source)) is None:
        return source
    lines = source.split("\n")
    for row in range(declaration.lineno - 1, declaration.end_lineno or 0):
        lines[row] = f"# {lines[row]}"
    return apply_overrides("\n".join(lines), constants)


def _declaration(source: str) -> ast.Assign | None:
    try:
        statements = parse(source).body if "TUNABLE" in source else []
    except SyntaxError:
        return None
    return next((s for s in statements if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "TUNABLE"), None)
