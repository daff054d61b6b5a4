"""`export`."""

import re
from pathlib import Path
from typing import Any

from agent.cli.leaderboard import filters
from agent.export import exporting
from agent.options import load_options, typed_options
from agent.report.console import say, say_json, tell
from agent.report.formatting import baseline_name, describe
from agent.search.venues import open_venue
from agent.store.files import write_output
from agent.store.leaderboard import Leaderboard
from agent.store.results import result_line
from agent.store.solutions import Solution, load_solution
from evaluator import Problem, UsageError


def export(name: str, output: Path, shapes: list[str], given: dict[str, Any], as_json: bool) -> int:
    options = load_options(given)
    with open_venue(options) as venue:
        wanted = filters(given) | {"device": venue.machine(options.device).device}
        solution = load_solution(Leaderboard(options.workspace).one(name, **wanted))
        _check_files(Path(name).expanduser(), output, solution)
        done = exporting.export(venue, solution, [_overrides(text, solution) for text in shapes], options, tell)
    write_output(output, done.text)
    for session, vetted in done.shapes:
        if as_json:
            more = {"output": str(output), "cuda_graph": vetted.any_stream if session.settings.on_gpu else None}
            say_json(result_line(session.contest, vetted.verdict, vetted.solution.path, **more))
        else:
            say(f"{', '.join(map(str, session.description.inputs))}: {describe(vetted.verdict)}")
        if losses := [baseline_name(name) for name, speedup in vetted.verdict.speedups.items() if speedup < 1]:
            tell(f"Warning: this kernel is slower than {' and '.join(losses)}.")
    if not as_json:
        say(f"Wrote {output}. Its patch(model) puts the kernel into your module.")
    return 0


def _check_files(named: Path, output: Path, solution: Solution) -> None:
    if output.resolve() == named.resolve() or solution.folder.resolve() in output.resolve().parents:
        raise UsageError(f"-o {output} would overwrite what is being exported. Choose another file.")
    is_problem_file = named.is_file() and named.stem == solution.record.contest.problem
    if is_problem_file and Problem.load(named).text != solution.problem().text:
        raise UsageError(
            f"{named} has changed since its solution was stored. `fusewright run {named}` makes a new one."
        )


def _overrides(text: str, solution: Solution) -> dict[str, Any]:
    try:
        overrides = typed_options({"set": re.split(r"[,\s]\s*(?=\w+\s*=)", text.strip())}).overrides
        solution.problem().with_overrides(overrides)
    except UsageError as error:
        raise UsageError(str(error).replace("--set", "--shape")) from None
    return overrides
