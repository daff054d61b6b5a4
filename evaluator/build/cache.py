"""The build cache: a folder for each candidate and for each set of shared headers, bounded in size."""

import fcntl
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from evaluator.errors import UsageError
from evaluator.facts import Machine
from evaluator.limits import GIB
from evaluator.process import folders
from evaluator.process.cache_root import KINDS, cache_root
from evaluator.text import digest

_DEFAULT_GIB = 10
_FULL_AFTER_TRIMMING = 0.9  # the room that this leaves makes trimming rare
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("FUSEWRIGHT_CACHE_GB") or str(_DEFAULT_GIB)
    with suppress(ValueError):
        if 0 <= (limit := float(text) * GIB) < math.inf:
            return int(limit)
    raise UsageError(f"FUSEWRIGHT_CACHE_GB is {text!r}. Set it to a number of GiB, such as {_DEFAULT_GIB}.")


class Entry:
    """A folder in the cache. It counts as sound only while a marker, out of a candidate's reach, says so.

    Its lock file holds its size, and was last written when it was last used.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._marker, self._lock = folder.with_suffix(".sound"), folder.with_suffix(".lock")

    @property
    def cached(self) -> bool:
        return self._marker.exists()

    def mark_sound(self) -> None:
        self._marker.touch()

    @contextmanager
    def use(self, wait: bool = True) -> Iterator[Path]:
        """Hold the folder. If the last use ended badly, it may hold a stale lock or half an object file: clear it."""
        limit = cache_limit()
        with _locked(self._lock, fcntl.LOCK_EX if wait else _AT_ONCE) as lock:
            if not self.cached:
                folders.remove(self.folder)
            self._marker.unlink(missing_ok=True)
            self.folder.mkdir(exist_ok=True)
            before = _read_number(lock) or 0
            lock.truncate(0)  # if this process is killed, the folder is measured again
            try:
                yield self.folder
            finally:
                with suppress(OSError):  # a full disk must not hide what happened in the folder
                    _write_number(lock, size := folders.size_of(self.folder))
                    _account(size - before, limit)

    def share(self, fill: Callable[[], object]) -> IO[bytes]:
        """Keep the folder for reading until the result is closed. Of all who ask, the first fills it."""
        while True:
            lock = _locked(self._lock, fcntl.LOCK_SH)
            if self.cached:
                os.utime(lock.fileno())
                return lock
            lock.close()
            # Waiting to write would be endless if another has just filled it, and now reads.
            with suppress(BlockingIOError), self.use(wait=False) as folder:
                if not any(folder.iterdir()):
                    fill()
                self.mark_sound()
            time.sleep(0.01)

    def usage(self) -> tuple[float, int]:
        """When it was last used, and its size."""
        with suppress(OSError), self._lock.open("rb") as lock:
            size = _read_number(lock)
            return os.fstat(lock.fileno()).st_mtime, folders.size_of(self.folder) if size is None else size
        return 0, folders.size_of(self.folder)

    def evict(self) -> bool:
        """Remove it, unless it is in use."""
        with suppress(BlockingIOError), _locked(self._lock, _AT_ONCE):
            self._marker.unlink(missing_ok=True)
            folders.remove(self.folder)
            self._lock.unlink()
            return True
        return False


class Build(Entry):
    """A candidate's folder, keyed by its whole source and by the machine.

    One evaluation holds it at a time, so a source gets another for each `variant`, such as other constants."""

    def __init__(self, source: str, machine: Machine, stock: bool = False, variant: str = "") -> None:
        super().__init__(folder_for("builds", machine, f"{stock}{variant}{source}"))


def folder_for(kind: str, machine: Machine, key: str) -> Path:
    name = digest(f"{key}{machine.name}{machine.architecture}{sorted(machine.versions.items())}")[:32]
    return cache_root() / kind / name


def entries(kind: str) -> list[Entry]:
    """Only what has the name of an entry, since the user may have chosen a folder that holds other things."""
    parent = cache_root() / kind
    names = {path.stem for path in parent.iterdir()}
    return [Entry(parent / name) for name in names if re.fullmatch("[0-9a-f]{32}", name)]


def clear() -> int:
    """Remove all that is not in use. Returns the bytes freed."""
    with _ledger() as ledger:
        return _trim(ledger, -1)


def _account(growth: int, limit: int) -> None:
    with _ledger() as ledger:
        total = _read_number(ledger)
        if total is None:
            _trim(ledger, limit)
        elif total + growth > limit:
            _trim(ledger, limit * _FULL_AFTER_TRIMMING)
        else:
            _write_number(ledger, total + growth)


def _ledger() -> IO[bytes]:
    """A running total of the sizes, which saves looking at the entries until the cache is full."""
    return _locked(cache_root() / "size", fcntl.LOCK_EX)


def _trim(ledger: IO[bytes], goal: float) -> int:
    """Evict the least recently used until the size is at most `goal`. Returns the bytes freed."""
    usages = {entry: entry.usage() for kind in KINDS for entry in entries(kind)}
    total, freed = sum(size for _, size in usages.values()), 0
    for entry in sorted(usages, key=usages.__getitem__):
        if total - freed > goal and entry.evict():
            freed += usages[entry][1]
    _write_number(ledger, total - freed)
    return freed


def _locked(path: Path, mode: int) -> IO[bytes]:
    """`filelock` has no shared locks, and can't remove a lock file safely."""
    while True:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, mode)
            with suppress(FileNotFoundError):  # it was evicted while we waited
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except BaseException:
            file.close()
            raise
        file.close()


def _read_number(file: IO[bytes]) -> int | None:
    text = os.pread(file.fileno(), 32, 0)
    return int(text) if text.isdigit() else None


def _write_number(file: IO[bytes], number: int) -> None:
    file.truncate(0)
    file.write(b"%d" % number)
