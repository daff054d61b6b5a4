"""The figures in the records of a workspace's GPU solutions. Without an argument, those of the bundled ones."""

import sys
from pathlib import Path

from agent.report.console import say_table
from agent.store import bundled
from agent.store.layout import folders_in
from agent.store.solutions import Solution, load_solution
from evaluator.source.axes import PREFIX

BASELINES = ("eager", "compile")
HEADER = ["problem", "author", "ms", "floor, ms", *(f"vs {name}" for name in BASELINES), "peak MiB / eager's"]
BLOCK_HEADER = ["block", "constants that differ", "input", "ms", "torch.compile, ms", "speed-up"]


def cells(solution: Solution) -> list[str]:
    record, verdict = solution.record, solution.record.verdict
    mark = {name: " †" if name in verdict.launch_bound else "" for name in ("candidate", *BASELINES)}
    speedups = [f"{verdict.speedups[name]:.2f}{mark[name]}" if name in verdict.speedups else "" for name in BASELINES]
    peaks = [(timing.peak_memory_bytes or 0) >> 20 for timing in (verdict.timing, verdict.baselines["eager"]) if timing]
    return [
        record.contest.problem,
        f"{record.origin.author}, {verdict.backend}",
        f"{solution.time_ms:.3g}{mark['candidate']}",
        f"{record.floor_ms:.3g}",
        *speedups,
        " / ".join(map(str, peaks)),
    ]


def block_cells(solution: Solution) -> list[str]:
    """By device time, as in a CUDA graph, and with the weights derived on every call."""
    record, verdict = solution.record, solution.record.verdict
    assert verdict.timing
    ours = max(verdict.timing.device_ms or solution.time_ms, verdict.unfrozen_ms or 0)
    theirs = verdict.baselines["compile"].device_ms or verdict.baselines["compile"].median_ms
    constants = {name: value for name, value in record.contest.overrides.items() if not name.startswith(PREFIX)}
    is_doubtful = "compile" in verdict.launch_bound  # a busy host can then stall the device, and flatter the kernel
    return [
        record.contest.problem + (", training" if record.contest.backward else ""),
        ", ".join(f"{name} {value}" for name, value in constants.items()),
        record.inputs[0].partition("[")[2].rstrip("]").replace(", ", " x "),
        f"{ours:.3f}",
        *(["†", "†"] if is_doubtful else [f"{theirs:.3f}", f"{theirs / ours:.1f}"]),
    ]


if __name__ == "__main__":
    root = Path(sys.argv[1], "solutions") if sys.argv[1:] else bundled.SOLUTIONS
    solutions = [load_solution(folder) for folder in sorted(folders_in(root, None))]
    on_gpu = [solution for solution in solutions if solution.record.machine.device != "cpu"]
    say_table(BLOCK_HEADER, sorted(block_cells(each) for each in on_gpu if each.record.verdict.sizes), "markdown")
    say_table(HEADER, [cells(each) for each in on_gpu if not each.record.verdict.sizes], "markdown")
