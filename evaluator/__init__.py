"""Problem and candidate in, verdict out. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evaluator.errors import FusewrightError, MachineError, ProblemError, UsageError

if TYPE_CHECKING:
    from evaluator.executors.local import Evaluator
    from evaluator.executors.venue import Venue
    from evaluator.problem import Problem
    from evaluator.settings import Settings
    from evaluator.verdict import Verdict

__all__ = [
    "Evaluator",
    "FusewrightError",
    "MachineError",
    "Problem",
    "ProblemError",
    "Settings",
    "UsageError",
    "Venue",
    "Verdict",
]

_MODULES = {
    "Evaluator": "executors.local",
    "Problem": "problem",
    "Settings": "settings",
    "Venue": "executors.venue",
    "Verdict": "verdict",
}


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that a command which needs none of them starts at once."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
