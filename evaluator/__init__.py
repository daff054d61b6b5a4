"""Problem and candidate in, verdict out. Importing this package does not import torch."""

from evaluator.client import Evaluator
from evaluator.errors import FusewrightError, MachineError, ProblemError, UsageError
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
    "Verdict",
]
