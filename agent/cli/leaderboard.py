"""`leaderboard`, which must answer at once."""

import gc
from pathlib import Path
from typing import Any

from agent.report.console import say_json, say_table, tell
from agent.store.leaderboard import Leaderboard
from agent.store.results import Line
from evaluator import UsageError

STYLES = ("table", "markdown", "csv", "json")
_SHORTFALLS = {"loss": "slower than", "tie": "ties with"}
_HEADER = [
    "problem",
    "device",
    "conditions",
    "backend",
    "author",
    "ms",
    "vs eager",
    "vs compile",
    "own kernels",
    "notes",
]


def filters(given: dict[str, Any]) -> dict[str, Any]:
    """What was typed narrows a listing. The settings file does not, or it would hide solutions unasked."""
    if not given.keys() - {"workspace"} and not (workspace_in(given) / "fusewright.toml").exists():
        return {}
    from agent.options import load_options, typed_options

    load_options(given)  # a typo in the settings is reported by every command
    names = {"overrides" if name == "set" else name for name in given}
    return typed_options(given).model_dump(
        include=names & {"device", "backend", "precision", "mode", "protocol", "backward", "overrides"}
    )


def workspace_in(given: dict[str, Any]) -> Path:
    return Path(given.get("workspace", ".")).expanduser()


def leaderboard(name: str | None, given: dict[str, Any], style: str) -> int:
    if style not in STYLES:
        raise UsageError(f"--format {style}: it must be one of {', '.join(STYLES)}.")
    gc.disable()  # it would search a large store's rows again and again, for cycles that they do not have
    rows = Leaderboard(workspace_in(given)).rows(name, **filters(given))
    if not rows:
        tell("No stored solution matches. `fusewright run PROBLEM` makes one.")
    if style == "json":
        for row in rows:
            say_json(row)
    elif rows or style == "csv":
        header, cells = _HEADER, [_cells(row, "" if style == "csv" else "x") for row in rows]
        if name:
            header = ["rank", *header]
            cells = [[str(row["rank"]), *rest] for row, rest in zip(rows, cells, strict=True)]
        say_table(header, cells, style)
    if broken := [row for row in rows if row["kernel"] != "intact"]:
        more = f", and so are the kernels of {len(broken) - 1} more rows" if broken[1:] else ""
        tell(f"Warning: {broken[0]['path']} is missing or edited{more}. Restore it, or judge it anew with `submit`.")
    return 0


def _cells(row: Line, times: str) -> list[str]:
    modes = ["eval" if row["mode"] == "eval" else "", "backward" if row["backward"] else ""]
    conditions = " ".join(filter(None, [row["precision"], *modes, row["variant"]]))
    speedups = [
        f"{row['speedups'][name]:.2f}{times}" if name in row["speedups"] else "" for name in ("eager", "compile")
    ]
    share = "" if row["own_kernel_share"] is None else f"{row['own_kernel_share']:.0%}"
    notes = [] if row["kernel"] == "intact" else [f"kernel.py {row['kernel']}"]
    notes += [f"{_SHORTFALLS[outcome]} {name}" for name, outcome in row["outcomes"].items() if outcome != "win"]
    notes += row["labels"]
    return [
        row["problem"],
        row["device"],
        conditions,
        row["backend"],
        row["author"],
        f"{row['time_ms']:.4g}",
        *speedups,
        share,
        ", ".join(notes),
    ]
