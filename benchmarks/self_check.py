"""The evaluator against itself: each problem's own model must verify, at a speed-up of 1."""

import argparse
import sys
from pathlib import Path

from agent.cli.terminal import say_table
from benchmarks.sweep import Row, parser, sweep
from evaluator import Evaluator, Problem, Settings
from evaluator.facts import Estimate
from evaluator.overrides import constants, value_of

CANDIDATES = {
    "copy": "ModelNew = Model",
    "twice": """
class ModelNew(Model):
    def forward(self, *inputs):
        super().forward(*inputs)
        return super().forward(*inputs)
""",
    "compiled": """
import torch

class ModelNew(Model):
    forward = torch.compile(Model.forward)
""",
}
_SMALL_SECONDS = 0.01


def shrink(evaluator: Evaluator, problem: Problem, settings: Settings) -> Problem:
    """Halve the batch, and then the largest sizes together, for as long as the problem is large and still runs."""

    def seconds(estimate: Estimate) -> float:
        return estimate.cost.flops / 60e9 + max(estimate.cost.traffic_bytes, estimate.cost.least_bytes) / 5e9

    current, stuck = evaluator.estimate(problem, settings), set[tuple[str, ...]]()
    while seconds(current) > _SMALL_SECONDS:
        values = {name: problem.overrides.get(name, value_of(problem.text, name)) for name in constants(problem.text)}
        sizes = {name: value for name, value in values.items() if isinstance(value, int) and value >= 16}
        groups = [
            tuple(sorted(n for n in sizes if sizes[n] == size)) for size in sorted(set(sizes.values()), reverse=True)
        ]
        batch = [("batch_size",)] * ((values.get("batch_size") or 0) > 2)
        if (group := next((group for group in batch + groups if group not in stuck), None)) is None:
            break
        smaller = problem.with_overrides(
            {name: max(2, values[name] // (4 if values[name] > 256 else 2)) for name in group}
        )
        estimate = evaluator.estimate(smaller, settings)
        if (estimate.error and not current.error) or seconds(estimate) > 0.95 * seconds(current):
            stuck.add(group)
        else:
            problem, current = smaller, estimate
    return problem


def main(arguments: argparse.Namespace) -> int:
    names = arguments.candidates.split(",")

    def measure(evaluator: Evaluator, path: Path) -> Row:
        problem, settings = Problem.load(path), evaluator.resolve(Settings(baselines=("eager",)))
        problem = problem if settings.on_gpu else shrink(evaluator, problem, settings)
        row: Row = {"device": evaluator.machine().name, "overrides": problem.overrides}
        for name in names:
            verdict = evaluator.evaluate(problem, f"{problem.source}\n{CANDIDATES[name]}\n", settings)
            row[name] = verdict.model_dump(include={"status", "reason", "labels", "left_out"}) | verdict.speedups
        return row

    def cell(row: Row, name: str) -> str:
        return row.get("error") or (f"{row[name]['eager']:.3f}" if "eager" in row[name] else row[name]["reason"])

    rows = sweep(arguments, measure)
    say_table(["problem", *names], [[row["problem"], *(cell(row, name) for name in names)] for row in rows], "markdown")
    return int(any("error" in row or any(row[name]["status"] != "verified" for name in names) for row in rows))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--candidates", default="copy", help=f"from {', '.join(CANDIDATES)}")
    sys.exit(main(options.parse_args()))
