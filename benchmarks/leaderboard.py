"""Times the commands that read the whole store, in a temporary workspace of 10,000 records or as many as are asked."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from agent.report.console import say_table
from agent.store import bundled
from agent.store.layout import RECORD, folders_in
from agent.store.solutions import load_solution

REPEATS = 5
LISTINGS = ["leaderboard", "leaderboard --json", "leaderboard --format markdown", "leaderboard softmax"]
PROMPT = "prompt softmax --device cpu --set batch_size=2"


def fill(workspace: Path, count: int) -> None:
    """With the bundled solutions, each copy as the only solution of a problem of its own: the longest listing."""
    originals = [load_solution(folder) for folder in sorted(folders_in(bundled.SOLUTIONS, None))]
    for number, original in zip(range(count), cycle(originals)):
        record = original.record.model_copy(deep=True)
        record.contest.problem += f"_{number}"
        folder = workspace.joinpath("solutions", record.contest.problem, *original.folder.parts[-2:])
        folder.mkdir(parents=True)
        (folder / RECORD).write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")
        for name in ("kernel.py", "problem.py"):
            (folder / name).write_bytes((original.folder / name).read_bytes())


def measure(command: str, workspace: Path) -> list[str]:
    """The lines printed, and the median seconds on the clock and on a CPU."""
    walls, cpus = [], []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), _cpu_seconds()
        arguments = [sys.executable, "-m", "agent", *command.split(), "--workspace", str(workspace)]
        output = subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout
        walls.append(time.perf_counter() - wall)
        cpus.append(_cpu_seconds() - cpu)
    return [f"{len(output.splitlines()):,}", *(f"{statistics.median(times):.2f}" for times in (walls, cpus))]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    with tempfile.TemporaryDirectory() as temporary:
        empty, full = Path(temporary, "empty"), Path(temporary, "full")
        fill(full, count)
        cases = [*((command, full) for command in LISTINGS), (PROMPT, empty), (PROMPT, full)]
        rows = [[command, f"{count if where == full else 0:,}", *measure(command, where)] for command, where in cases]
    say_table(["command", "records", "lines", "seconds", "CPU seconds"], rows, "markdown")
