"""How many public definitions import, and verify against themselves. docs/interop.md says where they come from.

python -m benchmarks.imports FOLDER... [--device cuda] [--most-gb 8] [--only PATTERN] [--import-only]
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agent.interop.definitions.conversion import convert
from agent.interop.definitions.schema import Definition, UnsupportedError, Workload, read_definition, read_workloads
from evaluator import Evaluator, FusewrightError, Problem, Settings
from evaluator.limits import GIB
from evaluator.source.axes import as_overrides, axes_of


def definitions_in(folders: list[Path]) -> Iterator[tuple[Definition, list[Workload]]]:
    """Each name once in a folder, with its workloads where the folder has them."""
    for folder in folders:
        seen = set()
        for path in sorted([*folder.glob("**/definitions/**/*.json"), *folder.glob("**/definition.json")]):
            if (definition := read_definition(path)).name not in seen:
                seen.add(definition.name)
                files = [*path.parent.glob("workload.jsonl"), *folder.glob(f"**/workloads/*/{path.stem}.jsonl")]
                yield definition, read_workloads(files[0], definition) if files else []


def at_lowest(problem: Problem, span: int) -> Problem:
    """With each axis kept to `span` values at the low end of its range."""
    axes = {name: (low, min(high, low + span - 1)) for name, (low, high) in axes_of(problem.source).items()}
    return problem.with_overrides({name: high for name, (_, high) in axes.items()} | as_overrides(axes))


def outcome(evaluator: Evaluator, problem: Problem, settings: Settings, most_bytes: float) -> tuple[str, str]:
    try:
        if (size := evaluator.estimate(problem, settings).cost.input_bytes) > most_bytes:
            return "too large", f"{size / GIB:.1f} GiB of inputs"
        verdict = evaluator.evaluate(problem, f"{problem.source}\nModelNew = Model\n", settings)
    except FusewrightError as error:
        return "error", str(error)
    return verdict.status, verdict.reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--most-gb", type=float, default=8, help="pass over definitions with larger inputs")
    parser.add_argument("--span", type=int, help="keep each axis to this many values at its low end")
    parser.add_argument("--only", default="", help="a regular expression for the names")
    parser.add_argument("--part", nargs=2, type=int, default=[0, 1], metavar=("I", "N"), help="every Nth, from the Ith")
    parser.add_argument("--import-only", action="store_true")
    arguments = parser.parse_args()
    settings = Settings(device=arguments.device, precision="native", baselines=("eager",), timeout=600)
    counts: Counter[str] = Counter()
    with Evaluator() as evaluator:
        chosen = [pair for pair in definitions_in(arguments.folders) if re.search(arguments.only, pair[0].name)]
        for definition, workloads in chosen[arguments.part[0] :: arguments.part[1]]:
            try:
                problem = Problem(name=definition.name, text=convert(definition, workloads).text)
                problem = at_lowest(problem, arguments.span) if arguments.span else problem
                status, reason = "imported", ""
            except UnsupportedError as error:
                status, reason = "refused", str(error)
            if status == "imported" and not arguments.import_only:
                status, reason = outcome(evaluator, problem, evaluator.resolve(settings), arguments.most_gb * GIB)
            counts[status] += 1
            print(json.dumps({"definition": definition.name, "status": status, "reason": reason[:400]}), flush=True)
    print(json.dumps({"summary": counts}))


if __name__ == "__main__":
    main()
