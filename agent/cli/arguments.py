"""Opens what the commands' PROBLEM and FILE arguments name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agent.options import load_options
from agent.search.session import Session
from agent.search.venues import open_venue
from agent.store import catalogue
from evaluator import UsageError
from evaluator.limits import REPLY_BYTES
from evaluator.text import decode


@contextmanager
def open_session(name: str, given: dict[str, Any]) -> Iterator[Session]:
    listed = catalogue.load(name, load_options(given).workspace)
    options = load_options(listed.defaults | given)
    problem = listed.problem.with_overrides(options.overrides)
    with open_venue(options) as evaluator:
        yield Session(evaluator, problem, options, resize=not listed.keeps_sizes)


def read_reply(path: Path) -> str:
    """Of a file that is too large, only enough to show that it is."""
    try:
        with Path("/dev/stdin" if str(path) == "-" else path).open("rb") as file:
            return decode(file.read(4 * REPLY_BYTES + 8))[: REPLY_BYTES + 1]
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
