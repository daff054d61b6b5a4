"""The build cache: one folder per candidate, keyed by its whole source and by the machine."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from evaluator.errors import MachineError
from evaluator.facts import Machine
from evaluator.text import digest


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusewright"
    root = Path(os.environ.get("FUSEWRIGHT_CACHE") or default).absolute()
    try:
        for folder in ("builds", "locks"):
            (root / folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineError(
            f"Can't use the cache {root}: {error.strerror}. Set FUSEWRIGHT_CACHE to another folder."
        ) from None
    return root


class Build:
    """A candidate's cache folder. It counts as sound only while a marker, out of the candidate's reach, says so."""

    def __init__(self, source: str, machine: Machine, stock: bool = False) -> None:
        key = digest(f"{stock}{source}{machine.name}{machine.architecture}{sorted(machine.versions.items())}")[:32]
        self.folder = cache_root() / "builds" / key
        self._marker = self.folder.with_suffix(".sound")

    @property
    def cached(self) -> bool:
        return self._marker.exists()

    @contextmanager
    def use(self) -> Iterator[Path]:
        """Hold the folder. If the last use ended badly, it may hold a stale lock or half an object file: clear it."""
        with FileLock(self.folder.with_suffix(".lock")):
            if not self.cached:
                shutil.rmtree(self.folder, ignore_errors=True)
            self._marker.unlink(missing_ok=True)
            self.folder.mkdir(exist_ok=True)
            yield self.folder

    def mark_sound(self) -> None:
        self._marker.touch()
