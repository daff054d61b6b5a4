"""`report`, which reads the store and writes one page."""

from pathlib import Path
from typing import Any

from agent.cli.leaderboard import filters, workspace_in
from agent.report.console import say, say_json, tell
from agent.report.contents import ReportContents
from agent.report.page import render
from agent.store.files import write_output

_WARNINGS_SHOWN = 10


def report(output: Path, given: dict[str, Any], as_json: bool) -> int:
    workspace = workspace_in(given)
    contents = ReportContents(workspace, **filters(given))
    contests, warnings = contents.contests, contents.warnings
    write_output(output, render(contents))

    for fault in warnings[:_WARNINGS_SHOWN]:
        tell(f"Warning: {fault}")
    if len(warnings) > _WARNINGS_SHOWN:
        tell(f"Warning: the page lists {len(warnings) - _WARNINGS_SHOWN} more.")
    if not contests:
        tell("No stored solution or run matches. `fusewright run PROBLEM` makes one.")
    elif not any((workspace / name).is_dir() for name in ("solutions", "runs")):
        tell(f"{workspace.absolute()} has no solutions or runs yet, so the page shows only the bundled solutions.")

    counts = {
        "contests": len(contests),
        "solutions": sum(len(results.solutions) for results in contests),
        "attempts": sum(len(results.attempts) for results in contests),
    }
    if as_json:
        say_json({"path": str(output), **counts, "warnings": warnings})
    else:
        told = (f"{count} {name.removesuffix('s') if count == 1 else name}" for name, count in counts.items())
        say(f"Wrote {output}: {', '.join(told)}.")
    return 0
