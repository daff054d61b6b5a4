"""Locks a GPU against fusewright's other processes. Timing needs an exclusive claim, and other work a shared one.

Claims are granted in the order in which they were made. Each is a numbered file that its owner keeps locked, and it
is granted once every earlier claim that conflicts with it has let go. The kernel unlocks a dead process's files.
Every file is opened for both reading and writing, since NFS wants the one for a shared lock and the other for an
exclusive lock.
"""

import fcntl
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Literal

from evaluator.process.cache_root import cache_root

Claim = Literal["none", "shared", "exclusive"]


class GpuLock:
    """One claimant's place in the queue for a GPU."""

    def __init__(self, gpu: str) -> None:
        self._queue = cache_root() / "locks" / f"queue-{gpu}"
        self._ticket: IO[bytes] | None = None
        self._held: Claim = "none"

    def claim(self, claim: Claim) -> None:
        """Give up the present claim, and wait until the new one is granted."""
        if claim == self._held:
            return
        self.close()
        if claim == "none":
            return
        with ExitStack() as opened:
            for earlier in self._join_queue(claim, opened):
                fcntl.flock(earlier, fcntl.LOCK_SH)
                Path(earlier.name).unlink(missing_ok=True)  # still there only if its owner died
        self._held = claim

    def close(self) -> None:
        if self._ticket is not None:
            Path(self._ticket.name).unlink(missing_ok=True)
            fcntl.flock(self._ticket, fcntl.LOCK_UN)  # closing would leave the lock with any child forked meanwhile
            self._ticket.close()
        self._ticket, self._held = None, "none"

    def _join_queue(self, claim: Claim, opened: ExitStack) -> list[IO[bytes]]:
        """Take the next number. Returns the earlier claims to wait for."""
        self._queue.mkdir(parents=True, exist_ok=True)
        with (self._queue / "gate").open("a+b") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            try:
                tickets = list(self._queue.glob("[0-9]*"))
                number = 1 + max((int(ticket.stem) for ticket in tickets), default=0)
                self._ticket = (self._queue / f"{number}.{claim}").open("a+b")
                fcntl.flock(self._ticket, fcntl.LOCK_EX)
                earlier: list[IO[bytes]] = []
                for ticket in tickets:
                    if "exclusive" in (claim, ticket.suffix[1:]):
                        with suppress(FileNotFoundError):  # it has just been given up
                            earlier.append(opened.enter_context(ticket.open("r+b")))
                return earlier
            finally:
                fcntl.flock(gate, fcntl.LOCK_UN)
