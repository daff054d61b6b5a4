"""NVIDIA's tools: how to run a candidate under them, and how to read what they say."""

import csv
import re

# With torch's caching allocator, most stray accesses would land inside a block that it holds.
MEMCHECK = [
    *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"),
    *("--tool=memcheck", "--report-api-errors=no", "--show-backtrace=no", "--print-limit=2", "--padding=256"),
]
_PREFIX = "========= "
_TROUBLE = "Error:|Internal Sanitizer Error|not supported|Unable to"

STALL = "stall "  # how the name of a counter begins that is a share of the warps' cycles
_STALL_REASONS = (
    *("long_scoreboard", "short_scoreboard", "barrier", "wait", "no_instruction"),
    *("math_pipe_throttle", "mio_throttle", "lg_throttle"),
)
_COUNTERS = {
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2",
    "l1tex__throughput.avg.pct_of_peak_sustained_elapsed": "L1 and shared memory",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores",
    "sm__issue_active.avg.pct_of_peak_sustained_elapsed": "instruction issue",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy",
    **{f"smsp__warp_issue_stalled_{reason}_per_warp_active.pct": STALL + reason for reason in _STALL_REASONS},
}
NSIGHT_COMPUTE = [
    *("ncu", "--csv", "--clock-control=none", "--profile-from-start=off", "--launch-count=8"),
    "--target-processes=application-only",
]
COUNTING = [*NSIGHT_COMPUTE, f"--metrics={','.join(_COUNTERS)}"]


def bad_access(log: str) -> str:
    """The first that memcheck reports, or nothing."""
    lines = [line.removeprefix(_PREFIX).strip() for line in log.splitlines() if line.startswith(_PREFIX)]
    starts = (index for index, line in enumerate(lines) if re.match(r"Invalid |Misaligned |Out-of-range ", line))
    return next(("\n".join(lines[start : start + 5]) for start in starts), "")


def has_started(log: str) -> bool:
    return f"{_PREFIX}COMPUTE-SANITIZER" in log


def unchecked(log: str) -> str:
    """Why memcheck's silence proves nothing. When it can't attach, it still runs the program."""
    if not has_started(log):
        return "compute-sanitizer did not start"
    lines = [line.removeprefix(_PREFIX).strip() for line in log.splitlines() if line.startswith(_PREFIX)]
    return next((line[:300] for line in lines if re.search(_TROUBLE, line)), "")


def counters(log: str) -> dict[str, dict[str, float]]:
    """For the first launch of each kernel, how busy each unit was and why warps stalled, in percent."""
    found: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        if (unit := _COUNTERS.get(row.get("Metric Name", ""))) and re.fullmatch(r"[\d.]+", row["Metric Value"] or ""):
            found.setdefault(row["Kernel Name"][:90], {}).setdefault(unit, float(row["Metric Value"]))
    return found
