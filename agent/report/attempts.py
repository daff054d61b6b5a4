"""An attempt as a line of JSON."""

from typing import Any

from agent.store.results import result_line
from agent.store.runs import Attempt, Run


def attempt_line(run: Run, attempt: Attempt) -> dict[str, Any]:
    assert attempt.verdict and attempt.settled
    origin = {
        "author": attempt.origin.author,
        "attempt": attempt.id,
        "parent": attempt.origin.parent,
        "turn": attempt.turn,
    }
    return result_line(run.header.contest, attempt.verdict, attempt.path, **origin, stored=attempt.settled.stored)
