"""`submit`: judge and record answers to that prompt, and store the best."""

from pathlib import Path
from typing import Any

from agent.cli.arguments import open_session, read_reply
from agent.cli.display import Display
from agent.search import manual
from agent.search.history import history


def submit(name: str, files: list[Path], given: dict[str, Any], as_json: bool) -> int:
    replies = [read_reply(file) for file in files]
    with open_session(name, given) as session:
        earlier = len(history(session))  # so that the numbers are those of the next prompt
        with Display(as_json, earlier_attempts=earlier) as display:
            run = manual.submit(session, replies, display)
    return int(not all(attempt.time_ms for attempt in run.attempts))
