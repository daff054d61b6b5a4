"""`eval`: judge candidates, and store nothing."""

from pathlib import Path
from typing import Any

from agent.cli.arguments import open_session, read_reply
from agent.report.console import say, say_json
from agent.report.formatting import describe
from agent.search.session import candidate_in
from agent.store.results import result_line


def evaluate(name: str, files: list[Path], given: dict[str, Any], as_json: bool) -> int:
    candidates = [candidate_in(read_reply(file)) for file in files]
    failed = False
    with open_session(name, given) as session:
        for file, verdict in zip(files, session.evaluate(candidates), strict=True):
            failed |= not verdict.verified
            if as_json:
                say_json(result_line(session.contest, verdict, file))
            else:
                say(f"{file}: {describe(verdict)}")
    return int(failed)
