"""`report`, which reads the store and writes one page."""

from pathlib import Path
from typing import Any

from agent.cli.leaderboard import filters, workspace_in
from agent.report.console import say, say_json, tell
from agent.report.gathering import Gathering
from agent.report.page import render
from agent.store.files import write_output

_FAULTS_TOLD = 10


def report(output: Path, given: dict[str, Any], as_json: bool) -> int:
    workspace = workspace_in(given)
    gathering = Gathering(workspace, **filters(given))
    standings, faults = gathering.standings, gathering.faults
    write_output(output, render(gathering))

    for fault in faults[:_FAULTS_TOLD]:
        tell(f"Warning: {fault}")
    if len(faults) > _FAULTS_TOLD:
        tell(f"Warning: the page lists {len(faults) - _FAULTS_TOLD} more.")
    if not standings:
        tell("No stored solution or run matches. `fusewright run PROBLEM` makes one.")
    elif not any((workspace / name).is_dir() for name in ("solutions", "runs")):
        tell(f"{workspace.absolute()} has no solutions or runs yet, so the page shows only the bundled solutions.")

    counts = {
        "contests": len(standings),
        "solutions": sum(len(standing.solutions) for standing in standings),
        "attempts": sum(len(standing.attempts) for standing in standings),
    }
    if as_json:
        say_json({"path": str(output), **counts, "warnings": faults})
    else:
        told = (f"{count} {name.removesuffix('s') if count == 1 else name}" for name, count in counts.items())
        say(f"Wrote {output}: {', '.join(told)}.")
    return 0
