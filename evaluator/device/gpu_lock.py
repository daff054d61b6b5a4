"""Locks a GPU against fusewright's other processes. Timing needs an exclusive claim, and other work a shared one.

Claims are granted in the order in which they were made, except that a shared claim joins any that are still waiting.
Otherwise timings would split them into many turns, each of which leaves the GPU and most cores idle.

Each claim is a numbered file that its owner keeps locked, and it is granted once every earlier claim that conflicts
with it has let go. The kernel unlocks a dead process's files. Every file is opened for both reading and writing, since
NFS wants the one for a shared lock and the other for an exclusive lock.
"""

import fcntl
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal
from uuid import uuid4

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
        number = self._join_queue(claim)
        while earlier := self._in_the_way(claim, number):  # more may have joined them meanwhile
            for ticket in earlier:
                with suppress(FileNotFoundError), ticket.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_SH)
                    ticket.unlink()  # still there only if its owner died
        self._held = claim

    def close(self) -> None:
        if self._ticket is not None:
            Path(self._ticket.name).unlink(missing_ok=True)
            fcntl.flock(self._ticket, fcntl.LOCK_UN)  # closing would leave the lock with any child forked meanwhile
            self._ticket.close()
        self._ticket, self._held = None, "none"

    def _join_queue(self, claim: Claim) -> int:
        with self._tickets() as tickets:
            number = 1 + max(tickets.values(), default=0)
            if claim == "shared":
                timing = min((n for ticket, n in tickets.items() if ticket.suffix == ".exclusive"), default=math.inf)
                waiting = [n for ticket, n in tickets.items() if ticket.suffix == ".shared" and n > timing]
                number = max(waiting, default=number)
            self._ticket = (self._queue / f"{number}.{uuid4().hex}.{claim}").open("a+b")
            fcntl.flock(self._ticket, fcntl.LOCK_EX)
        return number

    def _in_the_way(self, claim: Claim, number: int) -> list[Path]:
        with self._tickets() as tickets:
            return [ticket for ticket, n in tickets.items() if n < number and "exclusive" in (claim, ticket.suffix[1:])]

    @contextmanager
    def _tickets(self) -> Iterator[dict[Path, int]]:
        """Each with its number. Nobody joins the queue meanwhile."""
        self._queue.mkdir(parents=True, exist_ok=True)
        with (self._queue / "gate").open("a+b") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            try:
                yield {ticket: int(ticket.name.partition(".")[0]) for ticket in self._queue.glob("[0-9]*")}
            finally:
                fcntl.flock(gate, fcntl.LOCK_UN)
