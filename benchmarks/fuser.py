"""The fuser alone, fully verified, against eager mode and torch.compile. Stores nothing."""

import argparse
import re
from pathlib import Path

from agent.fuser.proposer import fuse
from agent.report.console import say, say_table
from agent.store.results import SPEEDUP_CAP, geometric_mean
from benchmarks.sweep import Row, parser, sweep
from evaluator import Evaluator, Problem, Settings


def measure(evaluator: Evaluator, path: Path, settings: Settings, max_extra_memory: float | None) -> Row:
    """The first of the fuser's programs that verifies. Without one, the problem counts at eager mode's speed."""
    problem, settings = Problem.load(path), evaluator.resolve(settings)
    fused = fuse(evaluator, problem, settings, max_extra_memory)
    tries = [(program.approach, program.rewrites, program.source) for program in fused.programs]
    notes = list(fused.notes)
    for approach, rewrites, source in [*tries, ("declined", [], f"{problem.source}\nModelNew = Model\n")]:  # noqa: B007
        verdict = evaluator.evaluate(problem, source, settings)
        if verdict.timing:
            break
        notes.append(f"'{approach}' is {verdict.status}: {verdict.reason}")
    else:
        return {"error": " ".join(notes)}
    return {
        "device": evaluator.machine().name,
        "convolution": bool(re.search(r"nn\.Conv", problem.text)),
        "approach": approach,
        "rewrites": rewrites,
        "time_ms": verdict.time_ms,
        "speedups": verdict.speedups,
        "floor_ms": evaluator.describe(problem, settings).floor_ms,
        "peak_memory_bytes": verdict.timing.peak_memory_bytes,
        "eager_peak_memory_bytes": verdict.baselines["eager"].peak_memory_bytes,
        "labels": verdict.labels,
        "launch_bound": verdict.launch_bound,
        "kernel_ms": {
            name: sum(kernel.ms for kernel in kernels)
            for name, kernels in {"candidate": verdict.kernels, **verdict.baseline_kernels}.items()
        },
        "notes": notes,
    }


def report(rows: list[Row]) -> None:
    measured = [row for row in rows if "compile" in row.get("speedups", {})]
    cells = [
        [
            row["problem"],
            row["approach"],
            f"{row['time_ms']:.3g}",
            *(f"{row['speedups'][n]:.2f}" for n in ("eager", "compile")),
            ", ".join([*row["labels"], *(f"{name} bound by launching" for name in row.get("launch_bound", []))]),
        ]
        for row in measured
    ]
    say_table(["problem", "approach", "ms", "vs eager", "vs torch.compile", "labels"], cells, "markdown")
    counted = [row for row in measured if "constant_output" not in row["labels"]]
    groups = {"all": counted} | {
        name: [row for row in counted if row["convolution"] == wanted]
        for name, wanted in [("convolutions", True), ("others", False)]
    }
    summary = []
    for name, group in groups.items():
        if speedups := [row["speedups"]["compile"] for row in group]:
            means = [geometric_mean([min(value, cap) for value in speedups]) for cap in (SPEEDUP_CAP, float("inf"))]
            counts = [len(group), sum(value > 1 for value in speedups), sum(value < 0.95 for value in speedups)]
            summary.append([name, *(f"{mean:.2f}" for mean in means), *map(str, counts)])
    say()
    say_table(
        ["against torch.compile", "geometric mean, capped", "uncapped", "problems", "faster", "under 0.95x"],
        summary,
        "markdown",
    )
    for row in rows:
        if row not in measured:
            say(f"{row['problem']} was not measured: {row.get('error', 'torch.compile failed')}")


def main(arguments: argparse.Namespace) -> None:
    settings = Settings(precision=arguments.precision)
    report(sweep(arguments, lambda evaluator, path: measure(evaluator, path, settings, arguments.max_extra_memory)))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--precision", default="tf32")
    options.add_argument("--max-extra-memory", type=float, metavar="GIB")
    main(options.parse_args())
