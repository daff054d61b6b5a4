"""Where solutions lie: solutions/<problem>/<device>/<name>/, with a kernel, its problem and its record."""

import os
from contextlib import suppress
from pathlib import Path

from agent.store import bundled
from agent.store.files import slug
from evaluator import UsageError
from evaluator.limits import SOURCE_BYTES
from evaluator.text import read_text

FORMAT_VERSION = 1
RECORD = "record.json"
_USUAL_BYTES = 2**16


def folders_in(root: Path, problem: str | None) -> list[Path]:
    return [root / name for name in _names_in(root, problem)]


def solution_folders(workspace: Path, problem: str | None) -> list[str]:
    """The workspace's solutions, and the bundled ones that it does not have too.

    They are text, since making a Path for each of a large store takes as long as reading it.
    """
    roots = {root.resolve(): root for root in (bundled.SOLUTIONS, workspace / "solutions")}.values()
    return list({name: f"{root}/{name}" for root in roots for name in _names_in(root, problem)}.values())


def _names_in(root: Path, problem: str | None) -> list[str]:
    """Each as PROBLEM/DEVICE/NAME."""
    names = [slug(problem)] if problem else _subfolders(str(root))
    for _ in ("device", "name"):
        names = [f"{name}/{inner}" for name in names for inner in _subfolders(f"{root}/{name}")]
    return names


def _subfolders(folder: str) -> list[str]:
    """Those that start with a dot are being written or removed."""
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if not entry.name.startswith(".") and entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def read_stored(folder: Path | str, name: str) -> bytes:
    """A solution's file as UTF-8, for passes over the whole store. Only what an editor has saved needs decoding."""
    with suppress(OSError), open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        data = file.read(_USUAL_BYTES)
        if len(data) < _USUAL_BYTES and data.isascii() and data.endswith(b"\n") and b"\0" not in data:
            return data
    return read_text(Path(folder, name), SOURCE_BYTES).encode()


def damaged(folder: Path, cause: str) -> UsageError:
    fix = "Restore it, or `submit` the kernel beside it again."
    return UsageError(f"{folder / RECORD} is damaged ({cause}), so it is left out. {fix}")


def too_new(folder: Path) -> UsageError:
    return UsageError(f"{folder / RECORD} was written by a newer fusewright, so it is left out. Upgrade to read it.")
