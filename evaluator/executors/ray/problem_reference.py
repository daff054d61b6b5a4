"""A problem on its way to a node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import ray

from evaluator.executors.ray import problem_files
from evaluator.problem import Problem

T = TypeVar("T")


@dataclass
class ProblemReference:
    """A problem with the files that it needs. A node fetches them only if it lacks them."""

    problem: Problem
    key: str
    files: Any  # a reference into Ray's object store

    @classmethod
    def of(cls, problem: Problem, folder: Path) -> "ProblemReference":
        return cls(problem, *_upload(problem_files.listing(problem, folder)))

    @contextmanager
    def unpacked(self) -> Iterator[Problem]:
        with problem_files.unpacked(self.key, lambda: ray.get(self.files)) as folder:
            yield self.problem.model_copy(update={"folder": folder})


def replaced(value: Any, kind: type[T], change: Callable[[T], Any]) -> Any:
    """Change each object of a kind, also inside lists, tuples and dictionaries."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(replaced(item, kind, change) for item in value)
    if type(value) is dict:
        return {name: replaced(item, kind, change) for name, item in value.items()}
    return value


@lru_cache(maxsize=16)
def _upload(listing: problem_files.Listing) -> tuple[str, Any]:
    files = problem_files.read(listing)
    return problem_files.key_of(files), ray.put(files)
