"""Runs source text as a module."""

import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch

from evaluator.errors import FusewrightError, ProblemError
from evaluator.problem import Problem


def run_module(name: str, source: str, filename: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = filename
    # Triton and tracebacks read source through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), module.__dict__)
    return module


def load_problem(problem: Problem) -> ModuleType:
    if problem.folder is not None:
        sys.path.append(str(problem.folder))
    with blame_problem(problem, "does not import"):
        module = run_module("fusewright_problem", problem.source, _file_of(problem))
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not callable(getattr(module, name, None)):
            raise ProblemError(
                f"Problem {problem.name} lacks `{name}`. "
                "A problem file defines `Model`, `get_inputs()` and `get_init_inputs()`."
            )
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
        raise ProblemError(f"Problem {problem.name} needs the package `{error.name}`. Install it with pip.") from None
    except (torch.OutOfMemoryError, MemoryError):
        raise ProblemError(f"Problem {problem.name} ran out of memory. Make it smaller with --set.") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" (line {frame.lineno})" for frame in frames if frame.filename == _file_of(problem)]
        cause = f"{type(error).__name__}: {str(error).strip()[:500]}"
        raise ProblemError(f"Problem {problem.name} {what}{''.join(lines[-1:])}: {cause}") from None
