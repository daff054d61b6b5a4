"""Writes that leave either the old state or the new one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evaluator import MachineError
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
