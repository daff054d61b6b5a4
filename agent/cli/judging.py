"""`eval`, `prompt`, `submit` and `replay`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agent.cli.display import Display
from agent.cli.leaderboard import filters
from agent.options import load_options
from agent.report.console import say, say_json, tell
from agent.report.formatting import describe
from agent.search import manual
from agent.search import replay as replaying
from agent.search.session import Session, candidate_in
from agent.search.venues import open_venue
from agent.store import catalogue
from agent.store.leaderboard import Leaderboard
from agent.store.results import result_line
from agent.store.runs import runs_of
from agent.store.solutions import load_solution
from evaluator import FusewrightError, UsageError
from evaluator.limits import REPLY_BYTES
from evaluator.text import decode


@contextmanager
def _session(name: str, given: dict[str, Any]) -> Iterator[Session]:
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


def evaluate(name: str, files: list[Path], given: dict[str, Any], as_json: bool) -> int:
    candidates = [candidate_in(read_reply(file)) for file in files]
    failed = False
    with _session(name, given) as session:
        for file, verdict in zip(files, session.evaluate(candidates), strict=True):
            failed |= not verdict.verified
            if as_json:
                say_json(result_line(session.contest, verdict, file))
            else:
                say(f"{file}: {describe(verdict)}")
    return int(failed)


def prompt(name: str, given: dict[str, Any], as_json: bool) -> int:
    with _session(name, given) as session:
        text = manual.next_prompt(session)
    if as_json:
        say_json({"problem": session.problem.name, "prompt": text})
    else:
        say(text.rstrip())
    return 0


def submit(name: str, files: list[Path], given: dict[str, Any], as_json: bool) -> int:
    replies = [read_reply(file) for file in files]
    with _session(name, given) as session:
        earlier = sum(len(run.attempts) for run in runs_of(session.options.workspace, session.contest))
        with Display(as_json, earlier_attempts=earlier) as display:
            run = manual.submit(session, replies, display)
    return int(not all(attempt.time_ms for attempt in run.attempts))


def replay(names: list[str], given: dict[str, Any], update: bool, as_json: bool) -> int:
    options = load_options(given)
    board = Leaderboard(options.workspace)
    wanted = {name: value for name, value in filters(given).items() if name != "device"}  # others are skipped aloud
    entries = [entry for name in names for entry in board.entries(name, **wanted)] if names else board.entries(**wanted)
    if not entries:
        tell("No stored solution matches, so there is nothing to replay.")
    code = UsageError.exit_code if board.damaged or (names and not entries) else 0
    with open_venue(options) as evaluator:
        evaluator.machine(options.device)
        for entry in entries:
            try:
                result = replaying.replay(evaluator, load_solution(entry.folder), options)
            except FusewrightError as error:
                tell(f"Error: {error}")
                code = max(code, error.exit_code)
                continue
            _report(result, as_json)
            code = max(code, int(bool(result.regression)))
            if update and result.verdict and result.verdict.verified:
                tell(f"The record of {replaying.update(result).path} is up to date.")
    return code


def _report(result: replaying.Replay, as_json: bool) -> None:
    solution, record = result.solution, result.solution.record
    name = f"{record.contest.problem} ({record.verdict.backend}, {record.origin.author})"
    if result.verdict is None or result.session is None:
        if as_json:
            say_json({"problem": record.contest.problem, "path": str(solution.path), "skipped": result.skipped})
        else:
            say(f"{name}: skipped, {result.skipped}")
    elif as_json:
        recorded = {"time_ms": solution.time_ms, "speedups": record.verdict.speedups}
        more = {"recorded": recorded, "regression": result.regression, "changes": result.changes}
        say_json(result_line(result.session.contest, result.verdict, solution.path, **more))
    else:
        outcome = (
            f"REGRESSED: {result.regression}" if result.regression else f"holds: recorded at {solution.time_ms:.4g} ms"
        )
        say(
            "\n    ".join(
                [f"{name}: {describe(result.verdict)}", outcome, *(f"changed {change}" for change in result.changes)]
            )
        )
