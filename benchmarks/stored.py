"""The stored solutions' figures, from their records. `fusewright replay --update` measures them again."""

from pathlib import Path

from agent.cli.terminal import say_table
from agent.store.solutions import Solution, Solutions

BASELINES = ("eager", "compile", "max-autotune")


def cells(solution: Solution) -> list[str]:
    record, verdict = solution.record, solution.record.verdict
    speedups = [f"{verdict.speedups[name]:.2f}" if name in verdict.speedups else "" for name in BASELINES]
    peaks = [
        f"{(timing.peak_memory_bytes or 0) >> 20}" for timing in (verdict.timing, verdict.baselines["eager"]) if timing
    ]
    who = f"{record.origin.author}, {verdict.backend}"
    return [
        record.contest.problem,
        who,
        f"{solution.time_ms:.3g}",
        *speedups,
        f"{record.floor_ms:.3g}",
        " / ".join(peaks),
    ]


if __name__ == "__main__":
    on_gpu = [solution for solution in Solutions(Path()).all() if solution.record.machine.device != "cpu"]
    header = [
        "problem",
        "author",
        "ms",
        "vs eager",
        "vs torch.compile",
        "vs max-autotune",
        "floor, ms",
        "peak MiB / eager's",
    ]
    say_table(header, sorted(map(cells, on_gpu), key=lambda row: row[0]), "markdown")
