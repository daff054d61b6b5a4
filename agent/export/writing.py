"""The text of an exported file: the runtime's own modules, joined, and the swaps as data."""

import ast
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agent.export.runtime.swaps import Swap
from agent.fuser.trace import Code

_RUNTIME = Path(__file__).parent / "runtime"
_MODULES = ("layouts", "swaps", "twins", "chains", "sites", "calls", "patching")
_WIDTH = 120
_HEAD = '''"""Fused kernels, verified and written by fusewright. This file needs torch, and no fusewright.

    model = patch(model).eval()
    with torch.no_grad():
        output = model(inputs)

Under any conditions but those in KERNELS and SWAPS, or when gradients are needed, the original forward runs.
"""'''
_PATCH = '''def patch(model):
    """Put the kernels into the model, and return it. Its parameters and its state_dict stay as they are."""
    apply_swaps(model, SWAPS)
    return model
'''


def file_text(swaps: Sequence[Swap]) -> str:
    kernels = list({id(swap.kernel): swap.kernel for swap in swaps}.values())
    names: dict[int, Any] = {id(kernel): Code(f"KERNELS[{number}]") for number, kernel in enumerate(kernels)}
    short = [dataclasses.replace(swap, kernel=names[id(swap.kernel)]) for swap in swaps]
    imports, bodies = {"from math import inf"}, []
    for name in _MODULES:
        text = (_RUNTIME / f"{name}.py").read_text(encoding="utf-8")
        tree = ast.parse(text)
        found = [statement for statement in tree.body if isinstance(statement, ast.Import | ast.ImportFrom)]
        imports |= {line for line in map(ast.unparse, found) if not line.startswith("from agent")}
        title = re.sub(r"(?m)^", "# ", ast.get_docstring(tree) or "")
        bodies.append(f"{title}\n\n" + "\n".join(text.split("\n")[found[-1].end_lineno :]).strip())
    head = "\n".join([_HEAD, "", *sorted(imports, key=lambda line: (line.startswith("from"), line))])
    return "\n\n\n".join([head, *bodies, f"KERNELS = {_code(kernels)}", f"SWAPS = {_code(short)}", _PATCH])


def _code(value: Any, indent: str = "") -> str:
    if type(value) is str:
        return _quoted(value)
    if dataclasses.is_dataclass(value):
        opening, items, closing = f"{type(value).__name__}(", [(f"{k}=", v) for k, v in vars(value).items()], ")"
    elif isinstance(value, dict):
        opening, items, closing = "{", [(f"{key!r}: ", item) for key, item in value.items()], "}"
    elif isinstance(value, tuple | list):
        opening, closing = ("(", ")") if isinstance(value, tuple) else ("[", "]")
        items = [("", item) for item in value]
    else:
        return repr(value)
    if len(indent) + len(repr(value)) < _WIDTH - 20:
        return repr(value)
    inner = indent + "    "
    return "\n".join([opening, *(f"{inner}{key}{_code(item, inner)}," for key, item in items), indent + closing])


def _quoted(text: str) -> str:
    """Source stays readable where some kind of quotes can hold it as it is."""
    readable = text.endswith("\n") and re.sub(r"[\n\t]", "", text).isprintable()
    return next(
        (f"r{quotes}{text}{quotes}" for quotes in ("'''", '"""') if readable and quotes not in text), repr(text)
    )
