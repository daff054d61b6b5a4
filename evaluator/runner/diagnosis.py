"""Turns a candidate's exception into a status and a reason that a model can act on."""

import os
import re
import subprocess
import traceback
from pathlib import Path

from evaluator.errors import Failure
from evaluator.limits import SOURCE_BYTES
from evaluator.text import shorten

FILENAME = "candidate.py"

_ERRORS_SHOWN = 4
# g++ writes `file:3:7: error: ...` and nvcc `file(3): error: ...`.
_LOCATED = re.compile(
    r"(?P<file>[^\s:(]+)[:(](?P<line>\d+)(?::\d+)?\)?: (?:fatal |catastrophic )?error\b:? ?(?P<text>.*)"
)
_UNLOCATED = re.compile(r".*(?:error|fatal)\s*:.*|.*undefined reference.*")
_COMPILER_PACKAGES = ("triton.compiler", "triton.runtime.errors", "torch._inductor.exc")


def diagnose(error: BaseException, source: str) -> Failure:
    causes = _causes(error)
    if failed := next((cause for cause in causes if isinstance(cause, subprocess.CalledProcessError)), None):
        output = "\n".join(_text(part) for part in (failed.stdout, failed.stderr, error, _own_log()))
        return Failure("compile_error", compiler_errors(output, source) or _traceback(error))
    if compiling := [cause for cause in causes if type(cause).__module__.startswith(_COMPILER_PACKAGES)]:
        return Failure("compile_error", _triton_error(compiling[-1], source) or _traceback(error))
    if compiler_errors(str(error), source, located_only=True):  # the candidate ran a compiler and raised its output
        return Failure("compile_error", compiler_errors(str(error), source))
    unlinked = isinstance(error, ImportError | OSError) and ".so" in str(error) and "symbol" in str(error)
    return Failure("compile_error" if unlinked or isinstance(error, SyntaxError) else "crashed", _traceback(error))


def compiler_errors(output: str, source: str, located_only: bool = False) -> str:
    """The first errors in a compiler's output, each at the candidate's own line where that can be found."""
    found: dict[str, None] = {}
    for line in output.splitlines():
        if match := _LOCATED.match(line.strip()):
            found[_place(_lines_of(match["file"]), int(match["line"]), source, match["text"])] = None
        elif not located_only and _UNLOCATED.fullmatch(line[:1000]):
            found[line.strip()] = None
    return "\n".join(shorten(error, 700) for error in list(found)[:_ERRORS_SHOWN])


def _place(compiled: list[str], number: int, source: str, message: str) -> str:
    """Find line `number` of the compiled text in the candidate. Its neighbours tell repeated lines apart."""
    if not 0 < number <= len(compiled) or not (text := compiled[number - 1].strip()):
        return f"error: {message}"
    lines = source.splitlines()

    def matching_neighbours(index: int) -> int:
        shifts = (
            shift for shift in range(-4, 5) if 0 <= index + shift < len(lines) and 0 < number + shift <= len(compiled)
        )
        return sum(lines[index + shift].strip() == compiled[number - 1 + shift].strip() for shift in shifts)

    best = max((index for index, line in enumerate(lines) if text in line), key=matching_neighbours, default=None)
    where = "in a header or generated code" if best is None else f"line {best + 1}"
    return f"{where}: error: {message}\n    {text}"


def _triton_error(error: BaseException, source: str) -> str:
    kernel, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", None)
    if not kernel or not line:
        return ""
    message = getattr(error, "error_message", None) or repr(_causes(error)[-1])
    return _place(kernel.splitlines(), line, source, message)


def _traceback(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(FILENAME)]
    lines = [f"line {frame.lineno}, in {frame.name}: {frame.line}" for frame in frames[-5:]]
    return "\n".join([f"{type(error).__name__}: {shorten(str(error).strip(), 1500)}", *lines])


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _lines_of(file: str) -> list[str]:
    try:
        return Path(file).read_text(errors="replace").splitlines()
    except OSError:
        return []


def _own_log() -> bytes:
    return os.pread(1, SOURCE_BYTES, 0)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
