"""From what the user typed to problem files."""

import re
from pathlib import Path

from agent.store import bundled
from evaluator import UsageError
from evaluator.text import suggestion


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled.PROBLEMS.glob("*.py"))}


def find(name: str) -> list[Path]:
    """A file, a built-in name, or the files of a folder."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if known := built_in().get(name.removesuffix(".py")):
        return [known]
    if not path.is_dir():
        if "/" in name or name.endswith(".py"):
            raise UsageError(f"There is no file or folder {name}.")
        raise UsageError(f"Unknown problem '{name}'.{suggestion(name, built_in())} `fusewright problems` lists them.")
    files = [file for file in path.glob("*.[pP][yY]") if not file.name.startswith(("_", "."))]
    if not files:
        raise UsageError(f"The folder {name} has no problem files (*.py).")
    return sorted(
        files, key=lambda file: [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", file.name)]
    )


def find_one(name: str) -> Path:
    first, *others = find(name)
    if others:
        raise UsageError(f"{name} holds {1 + len(others)} problems, and this command takes one. Name its file.")
    return first
