"""A candidate's failure becomes a verdict. Any other failure is an error that names its cause and the fix."""

from typing import Literal

FailedStatus = Literal["incorrect", "rejected", "no_code", "compile_error", "crashed", "timeout"]
NOT_LINUX = "fusewright judges kernels only on Linux. Use WSL2, a container or a virtual machine."


class FusewrightError(Exception):
    exit_code = 3


class UsageError(FusewrightError):
    """Bad arguments, settings or files."""

    exit_code = 2


class ProblemError(UsageError):
    """The problem does not load, run or fit, or cannot be verified."""


class MachineError(FusewrightError):
    """The machine lacks something, or the evaluator itself failed."""


class WorkerError(MachineError):
    """Trusted code failed in a worker, or the worker died. Other work can go on."""


PASSED_ON = {kind.__name__: kind for kind in (ProblemError, UsageError, MachineError, WorkerError)}  # between processes


class Failure(Exception):
    """Ends a candidate's evaluation. It never leaves the evaluator, which turns it into a verdict."""

    def __init__(self, status: FailedStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
