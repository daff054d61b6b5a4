"""`check`: compile a candidate without running it."""

from pathlib import Path
from typing import Any

from agent.cli.arguments import read_reply
from agent.options import load_options
from agent.report.console import say, say_json
from agent.report.formatting import describe_compilation
from agent.search import tools
from agent.search.session import candidate_in
from agent.store import catalogue


def check(name: str, file: Path, architecture: str | None, given: dict[str, Any], as_json: bool) -> int:
    listed = catalogue.load(name, load_options(given).workspace)
    options = load_options(listed.defaults | given)
    problem, candidate = listed.problem.with_overrides(options.overrides), candidate_in(read_reply(file))
    reports = tools.check(problem, candidate, options, architecture)
    for report in reports:
        if as_json:
            say_json({"problem": problem.name, "path": str(file), **report.model_dump(mode="json")})
        else:
            say(f"{file}: {describe_compilation(report)}")
    return int(all(report.error for report in reports))  # the evaluator needs only one combination that works
