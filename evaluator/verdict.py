"""The result of judging one candidate."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StringConstraints, model_validator

from evaluator.errors import FailedStatus, Failure
from evaluator.limits import REASON_CHARACTERS
from evaluator.text import normalise, shorten

Status = Literal["verified"] | FailedStatus
Backend = Annotated[str, StringConstraints(pattern=r"^\w+$")]  # a name from evaluator.languages, or "torch"


class Timing(BaseModel):
    """The median of `calls` timed calls, and its 95% confidence interval."""

    median_ms: float = Field(gt=0)
    low_ms: float
    high_ms: float
    calls: int
    launch_ms: float = 0.0  # the host's time for a call on a GPU, below which no time is reported
    device_ms: float | None = None  # the median without the host's launching, as in a CUDA graph
    peak_memory_bytes: int | None = None  # beyond inputs and weights; on a GPU only
    saved_bytes: int | None = None  # what a training step saves for its backward pass, beyond those and the outputs


class TrialResult(BaseModel):
    """One check that passed. Errors are relative to the output's scale, for the output nearest to its limit.

    KernelBench's protocol has only the largest error, and that is absolute.
    """

    name: str
    error: float = 0
    error_limit: float = 0
    largest_error: float
    largest_error_limit: float


class KernelTime(BaseModel):
    """One kernel's part in a profiled call. `own` tells the candidate's kernels from a library's."""

    name: str
    ms: float
    own: bool
    registers: int | None = None
    stack_bytes: int | None = None  # spilled registers, and arrays that are indexed at run time
    shared_bytes: int | None = None  # of shared memory for a block, as it was launched


class SizeResult(BaseModel):
    """One point in a problem's range at which the candidate was right. Only a few points are timed."""

    values: dict[str, int]
    own_kernels: bool  # false where it fell back to library calls
    timing: Timing | None = None
    baselines: dict[str, Timing] = {}
    memchecked: bool = False

    @property
    def speedups(self) -> dict[str, float]:
        return _speedups(self.timing, self.baselines)


class TuningResult(BaseModel):
    """One combination of a candidate's tunable constants: its rough time, or why it failed.

    A combination that was slower than an earlier one has not been checked.
    """

    values: dict[str, Any]
    ms: float | None = None
    error: str = ""


class KernelResources(BaseModel):
    """What one compiled GPU kernel uses. For CUDA C++, shared memory that is asked for at launch is not included."""

    name: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


class CompileReport(BaseModel):
    """What compiling a candidate has shown, for one combination of its tunable constants. Nothing was run."""

    architecture: str = ""  # empty for a CPU's kernel
    values: dict[str, Any] = {}
    error: str = ""
    stopped: str = ""  # where the call needed a real device, so that later kernels were not compiled
    kernels: list[KernelResources] = []
    warnings: list[str] = []
    loops: list[str] = []  # of a CPU's kernel, what the vectoriser made of each


class Stretch(BaseModel):
    """Neighbouring instructions of a kernel, and the time that warps spend in them."""

    percent: float  # of all its warps' time
    instructions: int
    opcodes: dict[str, int]  # the commonest
    runs: int  # by any warp, of the instruction that runs most
    stalls: dict[str, float]  # the main reasons, in percent of this stretch's time
    bank_conflicts: float  # in percent of the whole kernel's shared memory traffic
    line: str  # the line of source that takes most of the time


class Verdict(BaseModel):
    """Whether a candidate is right and, if it is, how fast it is and what that was checked on."""

    status: Status
    reason: str = ""
    backend: Backend = "torch"
    timing: Timing | None = None
    baselines: dict[str, Timing] = {}
    clock_resolution_ms: float | None = None
    own_kernel_share: float | None = None
    kernels: list[KernelTime] = []
    baseline_kernels: dict[str, list[KernelTime]] = {}
    trials: list[TrialResult] = []
    sizes: list[SizeResult] = []  # for a problem with axes; the stated size comes first
    unfrozen_ms: float | None = None  # the device's time when the weights change before every call
    left_out: dict[str, str] = {}  # trials and baselines that gave no evidence, and why
    labels: dict[str, str] = {}
    flags: dict[str, str] = {}  # global torch flags that the candidate set
    tuned: dict[str, Any] = {}  # the values chosen for its tunable constants
    tuning: list[TuningResult] = []  # every combination that was tried
    renamed: dict[str, str] = {}  # its names for the reference's weights, where they differ
    memcheck: str = "not run"
    fast_build: bool = False  # `load_inline` may have taken short cuts, so the stock build has yet to confirm this

    @model_validator(mode="after")
    def _only_verified_has_times(self) -> "Verdict":
        if self.verified != (self.timing is not None) or (self.baselines and not self.verified):
            raise ValueError("a verdict has times if, and only if, it is verified")
        return self

    @classmethod
    def failed(cls, failure: Failure) -> "Verdict":
        return cls(status=failure.status, reason=shorten(normalise(failure.reason), REASON_CHARACTERS))

    @property
    def verified(self) -> bool:
        return self.status == "verified"

    @property
    def fallbacks(self) -> list[SizeResult]:
        """The sampled sizes at which none of the candidate's own kernels did the work."""
        return [size for size in self.sizes if not size.own_kernels]

    @property
    def time_ms(self) -> float | None:
        return self.timing.median_ms if self.timing else None

    @property
    def launch_bound(self) -> list[str]:
        """Those whose time is the host's and not the GPU's, so that it varies with the host and its load."""
        timings = {"candidate": self.timing, **self.baselines}
        kernels = {"candidate": self.kernels, **self.baseline_kernels}
        # A busy host can stall the timed calls for even longer than a steady launch takes, so the profile counts too.
        work = {name: sum(kernel.ms for kernel in kernels.get(name, [])) or math.inf for name in timings}
        return [name for name, t in timings.items() if t and t.launch_ms >= min(t.median_ms, work[name])]

    @property
    def speedups(self) -> dict[str, float]:
        return _speedups(self.timing, self.baselines)


def _speedups(timing: Timing | None, baselines: dict[str, Timing]) -> dict[str, float]:
    return {name: baseline.median_ms / timing.median_ms for name, baseline in baselines.items()} if timing else {}
