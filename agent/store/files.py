"""Writes that leave either the old state or the new one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evaluator import MachineError, UsageError
from evaluator.text import normalise


def slug(text: str) -> str:
    """A safe name for one folder."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:100] or "unnamed"


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{os.urandom(6).hex()}.tmp")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"Can't write {path}: {error.strerror}. Free some space, or choose another --workspace."
        ) from None


def write_text(path: Path, text: str) -> None:
    temporary = temporary_beside(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w", encoding="utf-8") as file:
                file.write(normalise(text))
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_output(path: Path, text: str) -> None:
    """A file that the user named. It is replaced in one step, which must not happen to a device or to a link itself."""
    try:
        path = path.expanduser()
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file. Name one.")
        write_text(path.resolve(), text)
    except (OSError, RuntimeError, MachineError) as error:
        cause = error.__context__ or error  # the store's own advice is about workspaces
        raise UsageError(f"Can't write {path}: {getattr(cause, 'strerror', cause)}. Choose another file.") from None
