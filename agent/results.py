"""Results as JSON lines, and summed up over a suite."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SPEEDUP_CAP = 10  # so that a few algebraic collapses cannot carry a mean

Line = dict[str, Any]


def result_line(contest: Any, verdict: Any, path: Path, **more: Any) -> Line:
    """From a Contest and a Verdict, each as an object or as stored."""
    contest, verdict = (part if isinstance(part, dict) else part.model_dump(mode="json") for part in (contest, verdict))
    timing, share = verdict["timing"], verdict["own_kernel_share"]
    return {
        **{key: contest[key] for key in ("problem", "device", "precision", "mode", "protocol")},
        "overrides": dict(contest["overrides"]),
        **{key: verdict[key] for key in ("status", "reason", "backend")},
        "time_ms": timing["median_ms"] if timing else None,
        "interval_ms": [timing["low_ms"], timing["high_ms"]] if timing else None,
        "speedups": {name: other["median_ms"] / timing["median_ms"] for name, other in verdict["baselines"].items()},
        "own_kernel_share": None if share is None else float(share),
        "labels": dict(verdict["labels"]),
        **{key: verdict[key] for key in ("left_out", "memcheck")},
        "path": str(path),
        **more,
    }


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


def summarise(best: Sequence[Line | None], baselines: Sequence[str]) -> dict[str, Any]:
    """`best` has an entry for each problem. One without a verified kernel fails each fast_p, and has no speed-up."""
    counted = [line for line in best if not (line and "constant_output" in line["labels"])]
    summary: dict[str, Any] = {
        "problems": len(best),
        "verified": sum(map(bool, best)),
        "constant": len(best) - len(counted),
    }
    for name in baselines:
        if speedups := [line["speedups"][name] for line in counted if line and name in line["speedups"]]:
            summary[name] = {
                "geometric_mean": geometric_mean([min(speedup, SPEEDUP_CAP) for speedup in speedups]),
                "geometric_mean_uncapped": geometric_mean(speedups),
                **{f"fast_{p:g}": sum(speedup > p for speedup in speedups) / len(counted) for p in (1, 1.5, 2)},
            }
    return summary
