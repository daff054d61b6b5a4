"""compute-sanitizer's memcheck: how to run a candidate under it, and how to read what it says."""

import re

# With torch's caching allocator, most stray accesses would land inside a block that it holds.
COMMAND = [
    *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"),
    *("--tool=memcheck", "--report-api-errors=no", "--show-backtrace=no", "--print-limit=2", "--padding=256"),
]
_PREFIX = "========= "


def findings(log: str) -> str:
    """The first bad access that the log reports, or nothing."""
    lines = [line.removeprefix(_PREFIX).strip() for line in log.splitlines() if line.startswith(_PREFIX)]
    start = next(
        (index for index, line in enumerate(lines) if re.match(r"Invalid |Misaligned |Out-of-range ", line)), None
    )
    return "" if start is None else "\n".join(lines[start : start + 5])
