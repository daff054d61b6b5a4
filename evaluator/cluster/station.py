"""What runs on a node: one actor for each GPU, or for all its CPUs, around an ordinary `Evaluator`."""

import os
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

    def unpack(self) -> Problem:
        return self.problem.model_copy(update={"folder": parcel.unpack(self.key, lambda: ray.get(self.files))})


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
        def work() -> Any:
            local = {name: it.unpack() if isinstance(it, Shipment) else it for name, it in arguments.items()}
            return getattr(self._evaluator, method)(**local)

        return answer(work)
