"""What an expert would read from a verified attempt's measurements, in sentences for a model."""

from evaluator import Verdict
from evaluator.judge.tools import STALL
from evaluator.limits import MIB

_BUSY = 65  # percent of a unit's peak from which it is the limit
_LOW_OCCUPANCY = 25
_REMEDIES = {
    "DRAM": "only moving fewer bytes will help",
    "L2": "reuse more in shared memory or registers, with larger tiles",
    "L1 and shared memory": "keep more in registers, widen the accesses, and look for bank conflicts",
    "tensor cores": "only less arithmetic, or a narrower type where it is allowed, will help",
    "instruction issue": "cut the instructions in the inner loop, such as index arithmetic, masks and conversions",
}
_STALLS = {
    "long_scoreboard": "for global memory or an mbarrier, so load further ahead, unless these are idle copying warps",
    "short_scoreboard": "for shared memory or a special function, so look for bank conflicts, and interleave more work",
    "barrier": "at barriers, so balance the warps' work, or buffer twice and synchronise less",
    "wait": "for the instruction before, so give each thread independent chains",
    "no_instruction": "for instructions, so unroll less",
    "math_pipe_throttle": "for a saturated arithmetic pipe, so do less of that kind of arithmetic",
    "mio_throttle": "for the queue to shared memory and special functions, so use fewer and wider accesses",
    "lg_throttle": "for the queue to global memory, so use fewer and wider accesses, and avoid spills",
}
_NOTABLE_STALL = 10  # percent of the warps' cycles


def observations(verdict: Verdict) -> list[str]:
    return [sentence for sentence in (_margin(verdict), _launching(verdict), _memory(verdict)) if sentence]


def reading_of(counters: dict[str, float]) -> str:
    """What one kernel's Nsight Compute counters mean."""
    return " ".join(filter(None, [_limit(counters), _stalls(counters)]))


def _stalls(counters: dict[str, float]) -> str:
    shares = sorted(((counters.get(STALL + reason, 0), reason) for reason in _STALLS), reverse=True)
    return " ".join(
        f"Warps spend {share:.0f}% of their cycles waiting {_STALLS[reason]}."
        for share, reason in shares[:2]
        if share >= _NOTABLE_STALL
    )


def _limit(counters: dict[str, float]) -> str:
    units = {unit: percent for unit, percent in counters.items() if unit in _REMEDIES}
    if not units:
        return ""
    busiest = max(units, key=lambda unit: units[unit])
    if units[busiest] >= _BUSY:
        return f"It is bound by {busiest}: {_REMEDIES[busiest]}."
    if counters.get("occupancy", 100) < _LOW_OCCUPANCY:
        return "No unit is busy and few warps are resident, so it waits: deepen the pipeline, or fit more blocks."
    return "No unit is near its peak, so it waits on latency or barriers: overlap loads with arithmetic."


def _margin(verdict: Verdict) -> str:
    shares = [
        (error / limit, trial.name)
        for trial in verdict.trials
        for error, limit in [(trial.error, trial.error_limit), (trial.largest_error, trial.largest_error_limit)]
        if limit > 0
    ]
    if not shares:
        return ""
    share, name = max(shares)
    return f"Its error is at most {share:.0%} of the tolerance, in the trial with {name}."


def _launching(verdict: Verdict) -> str:
    if verdict.timing is None or "candidate" not in verdict.launch_bound:
        return ""
    return (
        f"It is launch-bound: the host needs {verdict.timing.launch_ms:.3g} ms for a call, and the GPU waits for it. "
        "Faster kernels won't show until the call has fewer launches and less Python."
    )


def _memory(verdict: Verdict) -> str:
    timings = {"it": verdict.timing, **verdict.baselines}
    peaks = {name: t.peak_memory_bytes for name, t in timings.items() if t and t.peak_memory_bytes is not None}
    if "it" not in peaks:
        return ""
    figures = ", ".join(f"{peak / MIB:.1f} MiB for {name}" for name, peak in peaks.items())
    return f"Peak memory beyond inputs and weights: {figures}."
