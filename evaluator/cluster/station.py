"""What runs on a node: one actor for each GPU, or for all its CPUs, around an ordinary `Evaluator`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from evaluator.client import Evaluator
from evaluator.cluster import parcel
from evaluator.cluster.answers import answer
from evaluator.cluster.version import version
from evaluator.problem import Problem


@dataclass
class Shipment:
    """A problem with the files that it needs. A node fetches them only if it lacks them."""

    problem: Problem
    key: str
    files: Any  # a reference into Ray's object store

    @contextmanager
    def unpacked(self) -> Iterator[Problem]:
        with parcel.unpacked(self.key, lambda: ray.get(self.files)) as folder:
            yield self.problem.model_copy(update={"folder": folder})


class Station:
    """It outlives its calls, and with it the evaluator's work on a problem. Ray shows it only its own GPU."""

    def __init__(self, cores: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(cores)
        self._version = version()
        self._evaluator = Evaluator()

    def version(self) -> str:
        """A driver of any version asks this first, so its form must not change."""
        return self._version

    def call(self, method: str, arguments: dict[str, Any]) -> bytes:
        return answer(lambda: self._carry_out(method, arguments))

    def _carry_out(self, method: str, arguments: dict[str, Any]) -> Any:
        with ExitStack() as held:
            local = {
                name: held.enter_context(value.unpacked()) if isinstance(value, Shipment) else value
                for name, value in arguments.items()
            }
            return getattr(self._evaluator, method)(**local)
