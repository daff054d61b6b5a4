"""The compiler flags that shared headers can be made with.

They are made outside the sandbox, so none of a candidate's text reaches that compiler: it only picks from this table.
"""

import ast
from collections.abc import Iterable

from evaluator.source.static import parse

_KNOWN = (
    *("-O0", "-O1", "-O2", "-O3", "-Ofast", "-std=c++20", "-g", "-DNDEBUG"),
    *("-march=native", "-mtune=native", "-mfma", "-mf16c", "-mavx", "-mavx2", "-mavx512f"),
    *("-ffast-math", "-fno-math-errno", "-fno-trapping-math", "-funroll-loops", "-ftree-vectorize"),
    *("-fopenmp", "-fopenmp-simd", "-pthread", "-fPIC"),
)
_LAST_ONE_WINS = ("-O", "-std=")


def known_form(flags: Iterable[str]) -> list[str] | None:
    """The table's flags that mean the same, if there are such."""
    wanted = {flag for flag in flags if not _chooses_warnings(flag)}
    order_matters = any(sum(flag.startswith(kind) for flag in wanted) > 1 for kind in _LAST_ONE_WINS)
    return [flag for flag in _KNOWN if flag in wanted] if wanted.issubset(_KNOWN) and not order_matters else None


def likely_flags(source: str) -> list[str]:
    """A guess at the known form of the source's `extra_cflags`. The build checks it against the real ones."""
    try:
        nodes = list(ast.walk(parse(source)))
    except SyntaxError:
        return []
    given = next((node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "extra_cflags"), None)
    if isinstance(given, ast.Name):
        given = _assigned_to(given.id, nodes)
    constants = [node.value for node in ast.walk(given) if isinstance(node, ast.Constant)] if given else []
    return known_form(flag for text in constants if isinstance(text, str) for flag in text.split()) or []


def _assigned_to(name: str, nodes: list[ast.AST]) -> ast.expr | None:
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    return next((node.value for node in assignments if getattr(node.targets[0], "id", None) == name), None)


def _chooses_warnings(flag: str) -> bool:
    return flag == "-w" or (flag.startswith("-W") and "," not in flag)  # `-Wp,` and its kin pass other flags on
