"""The evaluator against itself: each problem's own model must verify, at a speed-up of 1."""

import argparse
import sys
from pathlib import Path
from typing import Any

from agent.report.console import say_table
from benchmarks.sweep import Row, parser, sweep
from evaluator import Evaluator, Problem, Settings
from evaluator.facts import Estimate
from evaluator.source.overrides import constants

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


def sizes_of(problem: Problem) -> dict[str, Any]:
    """The constants that are whole numbers or sequences of them. Runs in a worker."""
    from evaluator.runner.loading import load_problem

    values = {name: value for name, value in vars(load_problem(problem)).items() if name in constants(problem.text)}
    return {
        name: value
        for name, value in values.items()
        if _numbers(value) and all(type(n) is int for n in _numbers(value))
    }


def _numbers(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def shrink(evaluator: Evaluator, problem: Problem, settings: Settings) -> Problem:
    """Cut the batch to 2, and then each largest size wherever it occurs, while the problem is large and still runs."""

    def seconds(estimate: Estimate) -> float:
        return estimate.cost.flops / 60e9 + max(estimate.cost.traffic_bytes, estimate.cost.least_bytes) / 5e9

    def cut(value: Any, size: int) -> Any:
        if isinstance(value, list):
            return [cut(number, size) for number in value]
        return value // (8 if size > 2048 else 2) if value == size else value

    current, stuck = evaluator.estimate(problem, settings), set[int]()
    while seconds(current) > _SMALL_SECONDS:
        sizes = evaluator.run_job("benchmarks.self_check:sizes_of", problem=problem)
        if sizes.get("batch_size", 0) > 2 and 0 not in stuck:
            size, changes = 0, {"batch_size": 2}
        elif candidates := {n for value in sizes.values() for n in _numbers(value) if n >= 32} - stuck:
            size = max(candidates)
            changes = {name: cut(value, size) for name, value in sizes.items() if size in _numbers(value)}
        else:
            break
        estimate = evaluator.estimate(smaller := problem.with_overrides(changes), settings)
        if (estimate.error and not current.error) or seconds(estimate) >= seconds(current):
            stuck.add(size)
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
