"""What fast builds share: a precompiled header and pybind11's runtime, for each toolchain and set of flags."""

import ast
import logging
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from evaluator.cache import Entry, folder_for
from evaluator.errors import MachineError
from evaluator.facts import Machine
from evaluator.fastbuild import precompiled
from evaluator.fastbuild.slimming import INCLUDE
from evaluator.source import parse

logger = logging.getLogger("fusewright")

# Only these get from a candidate's text to a compiler outside the sandbox.
_KNOWN_FLAG = re.compile(
    r"""-O[0-3]? | -Ofast | -g | -DNDEBUG | -std=c\+\+(17|20) | -pthread | -m(arch|tune)=native
      | -m(avx2?|avx512(f|bw|dq|vl)|fma|f16c|sse4\.[12]|prefer-vector-width=(256|512))
      | -f(openmp|openmp-simd|fast-math|unroll-loops|tree-vectorize|omit-frame-pointer|PIC|fp-contract=(fast|off)
           |no-(math-errno|trapping-math|finite-math-only))""",
    re.VERBOSE,
)
_MOST_FLAGS = 16
_MAKE = "evaluator.fastbuild.precompiled:make"
# The locks on the folders that were given out last, which keep them in the cache while candidates build.
_held: deque[IO[bytes]] = deque(maxlen=32)


def applies_to(source: str) -> bool:
    return "load_inline" in source


def shared_headers(source: str, machine: Machine, run_job: Callable[..., Any]) -> Path:
    """The folder to give to `hook.install`. If it is empty, the build is slower but still right."""
    flags = _likely_flags(source)
    ours = [path.read_text() for path in (*sorted(INCLUDE.glob("slim/*")), Path(precompiled.__file__))]
    entry = Entry(folder_for("headers", machine, f"{flags}{ours}{sys.prefix}"))
    try:
        _held.append(entry.share(partial(run_job, _MAKE, folder=entry.folder, flags=flags)))
    except (MachineError, OSError) as error:
        logger.debug("No precompiled header: %s", error)
    return entry.folder


def _likely_flags(source: str) -> list[str]:
    """The `extra_cflags`, where they are plain to see and all known. The hook checks the guess."""
    with suppress(SyntaxError, ValueError, TypeError, StopIteration):
        nodes = list(ast.walk(parse(source)))
        assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
        given = next(node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "extra_cflags")
        literal = ast.literal_eval(assigned.get(given.id, given) if isinstance(given, ast.Name) else given)
        flags = precompiled.significant(" ".join(literal).split())
        if len(flags) <= _MOST_FLAGS and all(map(_KNOWN_FLAG.fullmatch, flags)):
            return flags
    return []
