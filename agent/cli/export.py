"""`export`."""

import re
from pathlib import Path
from typing import Any

from agent.cli.leaderboard import filters
from agent.export import exporting
from agent.interop.kernel_repository import check_folder, write_repository
from agent.options import load_options, typed_options
from agent.report.console import say, say_json, tell
from agent.report.formatting import baseline_name, describe
from agent.search.venues import open_venue
from agent.store.files import write_output
from agent.store.leaderboard import Leaderboard
from agent.store.outcomes import outcomes
from agent.store.results import result_line
from agent.store.solutions import Solution, load_solution
from evaluator import UsageError


def export(
    name: str, output: Path, shapes: list[str], given: dict[str, Any], as_json: bool, as_repository: bool = False
) -> int:
    if as_repository:
        check_folder(output)
    options = load_options(given)
    with open_venue(options) as venue:
        wanted = filters(given) | {"device": venue.machine(options.device).device}
        solution = load_solution(Leaderboard(options.workspace).one(name, **wanted))
        solution.check_export(Path(name).expanduser(), output)
        if as_repository and solution.record.contest.backward:
            raise UsageError("A training solution can't be a kernel repository. Export it as one file.")
        done = exporting.export(venue, solution, [_overrides(text, solution) for text in shapes], options, tell)
        if as_repository:
            usage = f"Its layer is {write_repository(output, done.text, solution, venue)}."
        else:
            write_output(output, done.text)
            usage = "Its patch(model) puts the kernel into your module."
    for session, vetted in done.shapes:
        if as_json:
            more = {"output": str(output), "cuda_graph": vetted.any_stream if session.settings.on_gpu else None}
            say_json(result_line(session.contest, vetted.verdict, vetted.solution.path, **more))
        else:
            say(f"{', '.join(map(str, session.description.inputs))}: {describe(vetted.verdict)}")
        if losses := [baseline_name(name) for name, outcome in outcomes(vetted.verdict).items() if outcome == "loss"]:
            tell(f"Warning: this kernel is slower than {' and '.join(losses)}.")
    if not as_json:
        say(f"Wrote {output}. {usage}")
    return 0


def _overrides(text: str, solution: Solution) -> dict[str, Any]:
    try:
        overrides = typed_options({"set": re.split(r"[,\s]\s*(?=\w+\s*=)", text.strip())}).overrides
        solution.problem().with_overrides(overrides)
    except UsageError as error:
        raise UsageError(str(error).replace("--set", "--shape")) from None
    return overrides
