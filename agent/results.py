"""Results as JSON lines, as the leaderboard, and summed up over a suite."""

import math
from pathlib import Path
from typing import Any

from agent.store.records import Contest
from agent.store.solutions import Solution
from evaluator import Verdict

SPEEDUP_CAP = 10  # so that a few algebraic collapses cannot carry a mean


def result_line(contest: Contest, verdict: Verdict, path: Path, **more: Any) -> dict[str, Any]:
    return {
        **contest.model_dump(mode="json", exclude={"problem_sha256"}),
        **verdict.model_dump(
            mode="json", include={"status", "reason", "backend", "own_kernel_share", "labels", "memcheck"}
        ),
        "time_ms": verdict.time_ms,
        "interval_ms": [verdict.timing.low_ms, verdict.timing.high_ms] if verdict.timing else None,
        "speedups": verdict.speedups,
        "left_out": verdict.left_out,
        "path": str(path),
        **more,
    }


def solution_line(solution: Solution) -> dict[str, Any]:
    record = solution.record
    more = {
        "author": record.origin.author,
        "inputs": record.inputs,
        "floor_ms": record.floor_ms,
        "date": record.date.isoformat(),
    }
    return result_line(record.contest, record.verdict, solution.path, **more)


def ranked(solutions: list[Solution], best_only: bool) -> list[tuple[int, Solution]]:
    """Each solution with its rank in its own contest."""
    contests: dict[str, list[Solution]] = {}
    for solution in sorted(solutions, key=lambda s: (s.record.contest.problem, s.record.contest.device, s.time_ms)):
        contests.setdefault(solution.record.contest.key, []).append(solution)
    return [entry for rivals in contests.values() for entry in enumerate(rivals[: 1 if best_only else None], 1)]


def geometric_mean(values: list[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


def summarise(best: list[Verdict | None], baselines: list[str]) -> dict[str, Any]:
    """`best` has an entry for each problem. One without a verified kernel fails each fast_p, and has no speed-up."""
    counted = [verdict for verdict in best if not (verdict and "constant_output" in verdict.labels)]
    summary: dict[str, Any] = {
        "problems": len(best),
        "verified": sum(map(bool, best)),
        "constant": len(best) - len(counted),
    }
    for name in baselines:
        speedups = [verdict.speedups[name] for verdict in counted if verdict and name in verdict.speedups]
        if speedups:
            summary[name] = {
                "geometric_mean": geometric_mean([min(speedup, SPEEDUP_CAP) for speedup in speedups]),
                "geometric_mean_uncapped": geometric_mean(speedups),
                **{f"fast_{p:g}": sum(speedup > p for speedup in speedups) / len(counted) for p in (1, 1.5, 2)},
            }
    return summary
