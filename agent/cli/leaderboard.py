"""`leaderboard`, which must answer at once."""

import gc
from pathlib import Path
from typing import Any

from agent.report.console import say_json, say_table, tell
from agent.store.leaderboard import Leaderboard
from agent.store.results import Line
from evaluator import UsageError

STYLES = ("table", "markdown", "csv", "json")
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
        include=names & {"device", "backend", "precision", "mode", "protocol", "overrides"}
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
        cells = [[str(row["rank"])] * bool(name) + _cells(row, "" if style == "csv" else "x") for row in rows]
        say_table(["rank"] * bool(name) + _HEADER, cells, style)
    return 0


def _cells(row: Line, times: str) -> list[str]:
    overrides = [f"{name}={value}" for name, value in row["overrides"].items()]
    conditions = " ".join([row["precision"], *["eval"] * (row["mode"] == "eval"), *overrides])
    speedups = [
        f"{row['speedups'][name]:.2f}{times}" if name in row["speedups"] else "" for name in ("eager", "compile")
    ]
    share = "" if row["own_kernel_share"] is None else f"{row['own_kernel_share']:.0%}"
    notes = [*(f"slower than {name}" for name, speedup in row["speedups"].items() if speedup < 1), *row["labels"]]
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
