"""Runs source text as a module."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from evaluator.device import policy
from evaluator.errors import FusewrightError, ProblemError
from evaluator.problem import Problem
from evaluator.source.foreign import foreign_convention
from evaluator.source.neighbours import embedded_files, line_in_file
from evaluator.text import normalise


def run_module(name: str, source: str, filename: str, known: dict[str, Any] | None = None) -> ModuleType:
    """`known` are names that the source can use without defining them."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({key: value for key, value in (known or {}).items() if not key.startswith("__")})
    module.__file__, filename = filename, normalise(filename)  # torch's tracers take only UTF-8
    # Triton and tracebacks read source through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), module.__dict__)
    return module


def names_of(problem_source: str) -> dict[str, Any]:
    """A problem's globals, as far as it runs in the sandbox, where its data files are out of reach."""
    with suppress(Exception):
        run_module("problem", problem_source, "problem.py")
    return vars(sys.modules["problem"])


def load_problem(problem: Problem) -> ModuleType:
    if problem.folder is not None:
        sys.path.append(str(problem.folder))
    with blame_problem(problem, "does not import"), policy.keeping_tf32():
        module = run_module("fusewright_problem", problem.source, _file_of(problem))
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not callable(getattr(module, name, None)):
            convention = "A problem file defines `Model`, `get_inputs()` and `get_init_inputs()`."
            raise ProblemError(
                f"Problem {problem.name} lacks `{name}`. {foreign_convention(problem.text) or convention}"
            )
    cloudpickle.register_pickle_by_value(module)  # a constructor's argument may be of a class that it defines
    return module


def _file_of(problem: Problem) -> str:
    return str((problem.folder or Path()) / f"{problem.name}.py")


@contextmanager
def blame_problem(problem: Problem, what: str) -> Iterator[None]:
    try:
        yield
    except FusewrightError:
        raise
    except ModuleNotFoundError as error:
        raise ProblemError(_missing_module(problem, error.name or str(error))) from None
    except (torch.OutOfMemoryError, MemoryError):
        raise ProblemError(f"Problem {problem.name} ran out of memory. Make it smaller with --set.") from None
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:500]}"
        message = f"Problem {problem.name} {what}{_place_of(error, problem)}: {cause}\n{_advice(error, problem)}"
        raise ProblemError(message.strip()) from None


def _place_of(error: BaseException, problem: Problem) -> str:
    """The last line that ran in the problem's file or in one of its modules."""
    modules = {normalise(str((problem.folder or Path()) / name)): name for name in embedded_files(problem.text)}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename in modules:
            return f" ({modules[frame.filename]}, line {frame.lineno})"
        if frame.filename == normalise(_file_of(problem)) and frame.name != "exec_module":
            return f" (line {line_in_file(problem.text, frame.lineno or 0)})"
    return ""


def _advice(error: BaseException, problem: Problem) -> str:
    if isinstance(error, ImportError) and "relative import" in str(error):
        return "A problem is not inside a package. Import a neighbour by its name: `from layers import Block`."
    if isinstance(error, OSError) and "from_pretrained" in problem.text:
        return "Workers get no token. If the model is gated or private, fetch it first with `hf download NAME`."
    return foreign_convention(problem.text)


def _missing_module(problem: Problem, name: str) -> str:
    start, top = f"Problem {problem.name} imports `{name}`", name.partition(".")[0]
    if top != name and top in sys.modules:
        return f"{start}, but `{top}` has no such module."
    elsewhere = [Path.cwd(), *(problem.folder.parents if problem.folder else ())]
    for folder in elsewhere:
        if (folder / f"{top}.py").is_file() or any((folder / top).glob("*.py")):
            return f"{start}, which is in {folder}. Only a problem's own folder is searched, so move the problem there."
    return (
        f"Problem {problem.name} needs the package `{name}`. Install it with pip or, if it is your own module, "
        "put it beside the problem's file."
    )
