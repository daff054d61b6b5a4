"""`replay`: judge stored solutions again."""

from typing import Any

from agent.cli.leaderboard import filters
from agent.options import load_options
from agent.report.console import say, say_json, tell
from agent.report.formatting import describe
from agent.search import replay as replaying
from agent.search.venues import open_venue
from agent.store.leaderboard import Leaderboard
from agent.store.results import result_line
from agent.store.solutions import load_solution
from evaluator import FusewrightError, UsageError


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
