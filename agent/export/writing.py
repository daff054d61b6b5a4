"""The text of an exported file: the matcher's and the runtime's own modules, joined, and the kernels as data."""

import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from agent.export.runtime import patch
from agent.export.runtime.kernels import Kernel

_WIDTH = 120
_HEAD = '''"""Fused kernels, verified and written by fusewright. This file needs torch, and no fusewright.

    model = patch(model).eval()
    with torch.no_grad():
        output = model(inputs)

The kernels are in KERNELS, at the end. Those with `backward` serve calls that need gradients, and the others serve
calls that need none. Under any conditions but theirs, the model's own code runs. All the rest finds them in a model and
calls them.
"""'''
_PATCH = '''_patch_with = patch


def patch(model, frozen={frozen}):
    """Put the kernels into the model, and return it. Its parameters and its state_dict stay as they are.

    With `frozen`, the kernels keep what they derive from the weights, which must not change after the first call.
    """
    return _patch_with(model, KERNELS, frozen)
'''


def file_text(kernels: Sequence[Kernel], frozen: bool = False) -> str:
    imports, bodies = {"from math import inf, nan"}, []
    for module in _with_its_imports(patch):
        text = inspect.getsource(module)
        found = _imports_in(module)
        imports |= {line for line in map(ast.unparse, found) if not line.startswith("from agent")}
        title = re.sub(r"(?m)^", "# ", inspect.getdoc(module) or "").replace("# \n", "#\n")
        bodies.append(f"{title}\n\n" + "\n".join(text.split("\n")[found[-1].end_lineno :]).strip())
    head = "\n".join([_HEAD, "", *sorted(imports, key=lambda line: (line.startswith("from"), line))])
    return "\n\n\n".join([head, *bodies, f"KERNELS = {_code(list(kernels))}", _PATCH.format(frozen=frozen)])


def _with_its_imports(module: ModuleType) -> list[ModuleType]:
    """The project's modules that it needs, each after those that it imports."""
    names = [each.module or "" for each in _imports_in(module) if isinstance(each, ast.ImportFrom)]
    needed = [inner for name in names if name.startswith("agent.") for inner in _with_its_imports(sys.modules[name])]
    return list(dict.fromkeys([*needed, module]))


@cache
def _imports_in(module: ModuleType) -> list[ast.Import | ast.ImportFrom]:
    return [each for each in ast.parse(inspect.getsource(module)).body if isinstance(each, ast.Import | ast.ImportFrom)]


def _code(value: Any, indent: str = "") -> str:
    if type(value) is str:
        return _quoted(value)
    if dataclasses.is_dataclass(value):
        opening, closing = f"{type(value).__name__}(", ")"
        items = [(f"{field.name}=", getattr(value, field.name)) for field in dataclasses.fields(value)]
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
