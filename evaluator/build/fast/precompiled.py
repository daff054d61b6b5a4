"""Makes what fast builds share, and reads it: a precompiled header, pybind11's runtime, and a list of macros."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

from evaluator.build.fast.flags import known_form
from evaluator.build.fast.plan import Plan, quote
from evaluator.errors import MachineError

_HEADER, _RUNTIME, _FLAGS = "precompiled.h", "runtime.o", "flags.json"
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
# Through these, every extension would compile most of pybind11 again. They are compiled once, as the runtime.
_LARGE_FUNCTION = re.compile(
    r"""
    ^(?P<indent>\ *)(?:inline\ |PYBIND11_NOINLINE\ )?
    (?P<signature>\w[\w:]*\ [*&]?
        (?:initialize_generic | get_internals | get_local_internals | ensure_internals | format_value_and_trace
           | get_cached_module | cache_completed_module | get_function_record_PyTypeObject | try_translate_exceptions)
        \([^{};]*\)(?:\ const)?)
    \ \{\n.*?^(?P=indent)\}\n
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_ONLY_IN_RUNTIME = r"""#ifdef FUSEWRIGHT_RUNTIME
__attribute__((used)) \g<0>#else
\g<signature>;
#endif
"""


class _PlannedError(Exception):
    """Stops torch once it has written its plan."""


def make(folder: Path, flags: list[str]) -> None:
    """A job for a trusted worker."""
    from torch.utils import cpp_extension

    # torch plans an empty extension, so that every flag is that of a real one.
    with mock.patch.object(cpp_extension, "_run_ninja_build", side_effect=_PlannedError), suppress(_PlannedError):
        cpp_extension.load_inline("empty", "", extra_cflags=flags, build_directory=str(folder))
    script = folder / "build.ninja"
    script.write_text(re.sub(r"-DTORCH_EXTENSION_NAME=\S+", "", script.read_text()))  # or it would suit no other name
    _split_pybind11(Path(cpp_extension.include_paths()[0]) / "pybind11", folder / "include/pybind11")
    (folder / _HEADER).write_text("#include <slim/binding.h>\n")
    (folder / "core.cpp").write_text("#include <slim/core.h>\n")
    (folder / "runtime.cpp").write_text("#define FUSEWRIGHT_RUNTIME\n#include <pybind11/pybind11.h>\n")
    (folder / _FLAGS).write_text(json.dumps(flags))
    steps = [
        f"cflags = -isystem {quote(folder / 'include')} $cflags",
        f"build {_HEADER}.gch: compile {_HEADER}",
        f"build {_RUNTIME}: compile runtime.cpp",
        "build stock.macros: compile main.cpp\n  cflags = $stock_cflags -E -dM",
        "build slim.macros: compile core.cpp\n  cflags = $cflags -E -dM",
    ]
    plan = Plan(folder)
    if not plan.run(steps, f"{_HEADER}.gch", _RUNTIME, "stock.macros", "slim.macros"):
        raise MachineError(f"The shared headers do not compile:\n{plan.log.read_text(errors='replace')[-1000:]}")


def additions(folder: Path, flags: list[str]) -> list[str]:
    """The lines for ninja that use the header and the runtime, if those were made with the same flags."""
    if json.loads((folder / _FLAGS).read_text()) != known_form(flags):
        return []
    return [
        f"cflags = -isystem {quote(folder / 'include')} -include {quote(folder / _HEADER)} $cflags",
        f"ldflags = {quote(folder / _RUNTIME)} $ldflags",
    ]


def doubtful_macros(folder: Path) -> set[str]:
    """Those that the stock headers define and the slim ones may not, or the reverse."""
    stock, slim = (set(_MACRO.findall((folder / f"{kind}.macros").read_text())) for kind in ("stock", "slim"))
    return stock ^ slim


def _split_pybind11(original: Path, copy: Path) -> None:
    shutil.copytree(original, copy, copy_function=shutil.copyfile)
    for header in copy.rglob("*.h"):
        header.write_text(_LARGE_FUNCTION.sub(_ONLY_IN_RUNTIME, header.read_text()))
