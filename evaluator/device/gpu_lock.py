"""Turns on a GPU, among all of fusewright's processes. Timing needs an exclusive claim, and other work a shared one."""

import fcntl
from typing import Literal

from evaluator.process.cache_root import cache_root

Claim = Literal["none", "shared", "exclusive"]


class GpuLock:
    def __init__(self, gpu: str) -> None:
        self._path = cache_root() / "locks" / f"gpu-{gpu}"
        self._lock = self._path.open("a")
        self._held: Claim = "none"

    def claim(self, claim: Claim) -> None:
        if claim == self._held:
            return
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        self._held = "none"
        if claim != "none":
            # Whoever waits keeps the gate shut, so that a stream of shared claims cannot starve an exclusive one.
            with self._path.with_suffix(".gate").open("a") as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                fcntl.flock(self._lock, fcntl.LOCK_SH if claim == "shared" else fcntl.LOCK_EX)
            self._held = claim

    def close(self) -> None:
        self.claim("none")  # closing alone would leave the lock with any child that was forked meanwhile
        self._lock.close()
