"""Problem and candidate in, verdict out. Importing this package does not import torch."""

from typing import TYPE_CHECKING, Any

from evaluator.errors import FusewrightError, MachineError, ProblemError, UsageError
from evaluator.problem import Problem
from evaluator.settings import Settings
from evaluator.verdict import Verdict

if TYPE_CHECKING:
    from evaluator.client import Evaluator

__all__ = [
    "Evaluator",
    "FusewrightError",
    "MachineError",
    "Problem",
    "ProblemError",
    "Settings",
    "UsageError",
    "Verdict",
]


def __getattr__(name: str) -> Any:
    """Those who only read verdicts should not wait for the process machinery to import."""
    if name != "Evaluator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from evaluator.client import Evaluator

    return Evaluator
