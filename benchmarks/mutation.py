"""Seeds classic mistakes into right C++ kernels for the built-in problems, and counts how many the judge catches.

It runs on a CPU at small sizes. It fails if a right kernel is refused, or if a mutant verifies that is not known to be
harmless.
"""

import argparse
import re
import sys
from pathlib import Path

from agent.report.console import say_table
from benchmarks.mutation_cases import CANDIDATES, HARMLESS, MISTAKES
from benchmarks.sweep import Row, parser, sweep
from evaluator import Evaluator, Problem, Settings

_FOLDER = Path(__file__).parent / "candidates"
_WHY_HARMLESS = {(mistake, problem): why for mistake, problems, why in HARMLESS for problem in problems}


def kernels_for(name: str) -> str:
    """The sections of loops.cpp that the problem's candidate calls."""
    called = set(re.findall(r"\w+(?=[('])", CANDIDATES[name][2]))
    top, *sections = (_FOLDER / "loops.cpp").read_text().split("// == ")
    return "// ".join([top, *(section for section in sections if called & set(section.partition("\n")[0].split()))])


def mutants(kernels: str) -> dict[str, str]:
    mistakes = (item for kind in MISTAKES.values() for item in kind.items())
    return {mistake: kernels.replace(old, new) for mistake, (old, new) in mistakes if old in kernels}


def candidate(problem: Problem, kernels: str) -> str:
    _, arguments, result = CANDIDATES[problem.name]
    model = f"class ModelNew(Model):\n    def forward(self, {arguments}):\n        return {result}\n"
    return "\n".join([problem.source, f"SOURCE = {kernels!r}", (_FOLDER / "loops.py").read_text(), model])


def main(arguments: argparse.Namespace) -> int:
    settings = Settings(device="cpu", baselines=("eager",), protocol=arguments.protocol)
    arguments.problems = arguments.problems or list(CANDIDATES)

    def measure(evaluator: Evaluator, path: Path) -> Row:
        problem, right = Problem.load(path).with_overrides(CANDIDATES[path.stem][0]), kernels_for(path.stem)

        def judge(kernels: str) -> Row:
            verdict = evaluator.evaluate(problem, candidate(problem, kernels), settings)
            return verdict.model_dump(include={"status", "reason"})

        return {"right": judge(right), "mutants": {name: judge(kernels) for name, kernels in mutants(right).items()}}

    return report(sweep(arguments, measure))


def report(rows: list[Row]) -> int:
    faults = [[row["problem"], "none", row["error"]] for row in rows if "error" in row]
    rows = [row for row in rows if "error" not in row]
    faults += [[row["problem"], "none", row["right"]["reason"]] for row in rows if row["right"]["status"] != "verified"]
    statuses = {(name, row["problem"]): found["status"] for row in rows for name, found in row["mutants"].items()}
    # A mutant that does not build is the benchmark's fault, and no credit to the judge.
    faults += [[problem, name, "does not build"] for (name, problem), s in statuses.items() if s == "compile_error"]
    survivors = [key for key, status in statuses.items() if status == "verified"]
    faults += [[problem, name, "VERIFIED"] for name, problem in survivors if (name, problem) not in _WHY_HARMLESS]

    def counts(names: set[str]) -> list[str]:
        seeded, survived = ([key for key in keys if key[0] in names] for keys in (statuses, survivors))
        harmless = [key for key in survived if key in _WHY_HARMLESS]
        return [str(count) for count in (len(seeded), len(seeded) - len(survived), len(harmless))]

    kinds = {kind: set(names) for kind, names in MISTAKES.items()} | {"all": {name for name, _ in statuses}}
    say_table(["mistake", "mutants", "caught", "harmless"], [[k, *counts(v)] for k, v in kinds.items()], "markdown")
    harmless = [[key[1], key[0], _WHY_HARMLESS[key]] for key in survivors if key in _WHY_HARMLESS]
    say_table(["problem", "mistake", "remark"], harmless + faults, "markdown")
    return int(bool(faults))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--protocol", choices=["strict", "kernelbench"], default="strict")
    sys.exit(main(options.parse_args()))
