"""The figures in the records of a workspace's GPU solutions. Without an argument, those of the bundled ones."""

import sys
from pathlib import Path

from agent.report.console import say_table
from agent.store import bundled
from agent.store.layout import folders_in
from agent.store.solutions import Solution, load_solution

BASELINES = ("eager", "compile", "max-autotune")
HEADER = ["problem", "card", "author", "ms", "floor, ms", *(f"vs {name}" for name in BASELINES), "peak MiB / eager's"]


def cells(solution: Solution) -> list[str]:
    record, verdict = solution.record, solution.record.verdict
    mark = {name: " †" * (name in verdict.launch_bound) for name in ("candidate", *BASELINES)}
    speedups = [f"{verdict.speedups[name]:.2f}{mark[name]}" if name in verdict.speedups else "" for name in BASELINES]
    peaks = [(timing.peak_memory_bytes or 0) >> 20 for timing in (verdict.timing, verdict.baselines["eager"]) if timing]
    return [
        record.contest.problem,
        record.machine.name.removeprefix("NVIDIA ").split()[0],
        f"{record.origin.author}, {verdict.backend}",
        f"{solution.time_ms:.3g}{mark['candidate']}",
        f"{record.floor_ms:.3g}",
        *speedups,
        " / ".join(map(str, peaks)),
    ]


if __name__ == "__main__":
    root = Path(sys.argv[1], "solutions") if sys.argv[1:] else bundled.SOLUTIONS
    solutions = [load_solution(folder) for folder in sorted(folders_in(root, None))]
    say_table(
        HEADER, [cells(solution) for solution in solutions if solution.record.machine.device != "cpu"], "markdown"
    )
