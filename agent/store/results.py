"""Results as JSON lines, and summed up over a suite."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agent.store.outcomes import Outcome, compare

SPEEDUP_CAP = 10  # so that a few algebraic collapses cannot carry a mean

Line = dict[str, Any]


def result_line(contest: Any, verdict: Any, path: Path | str, **more: Any) -> Line:
    """From a Contest and a Verdict, each as an object or as stored."""
    contest, verdict = (part if isinstance(part, dict) else part.model_dump(mode="json") for part in (contest, verdict))
    timing, share = verdict["timing"], verdict["own_kernel_share"]
    return {
        **{key: contest[key] for key in ("problem", "device", "precision", "mode", "protocol")},
        "backward": bool(contest.get("backward")),
        "overrides": dict(contest["overrides"]),
        **{key: verdict[key] for key in ("status", "reason", "backend")},
        "time_ms": timing["median_ms"] if timing else None,
        "interval_ms": [timing["low_ms"], timing["high_ms"]] if timing else None,
        "speedups": _speedups(verdict),
        "outcomes": _outcomes(verdict),
        "unfrozen_ms": verdict.get("unfrozen_ms"),
        **{key: timing.get(key) if timing else None for key in ("peak_memory_bytes", "saved_bytes")},
        "sizes": [_size_line(size) for size in verdict.get("sizes", [])],
        "own_kernel_share": None if share is None else float(share),
        "labels": dict(verdict["labels"]),
        **{key: verdict[key] for key in ("left_out", "memcheck")},
        "path": str(path),
        **more,
    }


def _size_line(size: Line) -> Line:
    time_ms = size["timing"]["median_ms"] if size["timing"] else None
    return {
        "values": size["values"],
        "own_kernels": size["own_kernels"],
        "time_ms": time_ms,
        "speedups": _speedups(size),
        "outcomes": _outcomes(size),
    }


def _speedups(result: Line) -> dict[str, float]:
    return {name: other["median_ms"] / result["timing"]["median_ms"] for name, other in result["baselines"].items()}


def _outcomes(result: Line) -> dict[str, Outcome]:
    own = result["timing"]
    return {
        name: compare((own["low_ms"], own["high_ms"]), (other["low_ms"], other["high_ms"]))
        for name, other in result["baselines"].items()
    }


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


def summarise(best: Sequence[Line | None], baselines: Sequence[str]) -> dict[str, Any]:
    """`best` has an entry for each problem: None where no kernel is verified. Eager mode is always a baseline."""
    counted = [line for line in best if not (line and "constant_output" in line["labels"])]
    verified = sum(map(bool, best))
    summary: dict[str, Any] = {
        "problems": len(best),
        "verified": verified,
        "correctness": verified / len(best) if best else None,
        "constant": len(best) - len(counted),
    }
    for name in dict.fromkeys(("eager", *baselines)) if counted else ():
        summary[name] = _scores([line for line in counted if line and name in line["speedups"]], name, len(counted))
    return summary


def _scores(lines: list[Line], baseline: str, problems: int) -> dict[str, float | None]:
    """A problem without a speed-up fails each fast_p. In the mean of all it is 1, as its user keeps the baseline."""
    speedups = [line["speedups"][baseline] for line in lines]
    untied = [line["speedups"][baseline] for line in lines if not _is_tie(line, baseline)]
    capped = [min(speedup, SPEEDUP_CAP) for speedup in speedups]
    return {
        "geometric_mean_all": geometric_mean(capped + [1] * (problems - len(capped))),
        "geometric_mean": geometric_mean(capped) if speedups else None,
        "geometric_mean_uncapped": geometric_mean(speedups) if speedups else None,
        **{f"fast_{p:g}": sum(speedup > p for speedup in untied) / problems for p in (1, 1.5, 2)},
    }


def _is_tie(line: Line, baseline: str) -> bool:
    """KernelBench's own scores know no ties, and those under its protocol must compare with them."""
    return line.get("outcomes", {}).get(baseline) == "tie" and line["protocol"] == "strict"
