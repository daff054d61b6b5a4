"""`export --format solution`, which only rewrites a stored kernel, and so needs no GPU."""

from pathlib import Path
from typing import Any

from agent.cli.leaderboard import filters
from agent.interop.solution_json import solution_json
from agent.options import load_options
from agent.report.console import say, say_json
from agent.search.venues import open_venue
from agent.store.files import write_output
from agent.store.leaderboard import Leaderboard
from agent.store.results import result_line
from agent.store.solutions import load_solution
from evaluator import UsageError


def export_solution(name: str, output: Path, shapes: list[str], given: dict[str, Any], as_json: bool) -> int:
    if shapes:
        raise UsageError("A solution holds one kernel, so it takes no --shape. Search with --axis to cover a range.")
    options = load_options(given)
    solution = load_solution(Leaderboard(options.workspace).one(name, **filters(given)))
    solution.check_export(Path(name).expanduser(), output)
    with open_venue(options) as venue:
        write_output(output, solution_json(solution, venue))
    if as_json:
        say_json(result_line(solution.record.contest, solution.record.verdict, solution.path, output=str(output)))
    else:
        say(f"Wrote {output}, a solution for flashinfer-bench and SOL-ExecBench.")
    return 0
