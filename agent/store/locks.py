"""File locks that hold between processes, between threads, and between the machines that share an NFS folder.

The system releases a lock when its process ends, so a kill leaves nothing to clean up. On NFS, `flock` becomes a
byte-range lock, which needs a file that is open for writing. Such a lock may belong to the whole process, and end when
any of its descriptors for the file is closed. So threads queue among themselves before one opens the file.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from agent.store.files import writing
from evaluator import UsageError

_among_threads: dict[Path, threading.Lock] = {}


class Busy(UsageError):
    """Another command holds the lock."""


@contextmanager
def locked(path: Path, refuse: str | None = None) -> Iterator[None]:
    """Waits for the lock. If `refuse` names what it guards, raises Busy instead of waiting. Any thread may exit."""
    busy = Busy(f"Another command is working on {refuse}. Let it end, or stop it.")
    with ExitStack() as held:
        ours = _among_threads.setdefault(path.resolve(), threading.Lock())
        if not ours.acquire(blocking=refuse is None):
            raise busy
        held.callback(ours.release)
        with writing(path.parent):
            try:
                held.enter_context(FileLock(path, blocking=refuse is None, thread_local=False))
            except Timeout:
                raise busy from None
        yield
