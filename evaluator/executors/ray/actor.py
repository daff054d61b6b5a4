"""What runs on a node: one actor for each GPU, or for all its CPUs, around an ordinary `Evaluator`."""

import os
from contextlib import ExitStack
from typing import Any

from evaluator.executors.local import Evaluator
from evaluator.executors.ray.answers import answer
from evaluator.executors.ray.problem_reference import ProblemReference, replaced
from evaluator.executors.ray.version import version


class EvaluatorActor:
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
            local = replaced(arguments, ProblemReference, lambda reference: held.enter_context(reference.unpacked()))
            return getattr(self._evaluator, method)(**local)
