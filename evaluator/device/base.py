"""The few things that differ between a CPU and a GPU."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter  # bound here, before a candidate can patch `time`
from typing import TypeVar

import torch

from evaluator.device.gpu_lock import Claim
from evaluator.limits import MIB
from evaluator.process import host

T = TypeVar("T")
_LIBC = ctypes.CDLL(None, use_errno=True)
_TRIM_THRESHOLD, _MOST_MAPPINGS = -1, -4  # parameters of mallopt
# conda's Python is built for an old glibc, and lacks os.memfd_create and these.
_SEALABLE_AND_NOT_INHERITED, _ADD_SEALS, _NO_SHRINKING_OR_GROWING = 3, 1033, 6
# A turn lasts until its slowest member gives way. Much shorter ones leave all the others mostly waiting.
_SHARED_TURN_SECONDS = 6.0


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the page faults on the next would swamp a timing."""
    with suppress(AttributeError):
        _LIBC.mallopt(_MOST_MAPPINGS, 0)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


class Device:
    """A CPU. `Gpu` overrides what differs."""

    lead_in_ms = 0.0
    identity = ""  # the same in every process, whichever GPUs it sees

    def __init__(self, name: str = "cpu") -> None:
        self.name = name
        self._cores = os.sched_getaffinity(0)
        self._filler: torch.Tensor | None = None
        self._holding: Claim = "none"
        self._turn_ends = 0.0

    def synchronize(self) -> None:
        """Wait for all of this process's work on the device."""

    def release_memory(self) -> None:
        """Give cached memory back, for the other processes on the device."""

    def free_memory(self) -> int:
        return host.available_memory()

    def memory_in_use(self) -> int:
        """By this process's tensors, where that is known."""
        return 0

    def spread_threads(self, pid: int) -> None:
        """Of a stopped process. Linux may wake them all on one core, where each spins as it waits for the others."""
        with suppress(OSError):
            if others := self._cores - {here := _LIBC.sched_getcpu()}:
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    os.sched_setaffinity(int(thread.name), {here} if int(thread.name) == pid else others)

    def lead_in(self) -> None:
        """Before a timed call. The main thread is set free again, since what it starts inherits its cores."""
        os.sched_setaffinity(0, self._cores)

    def launch_time(self, work: Callable[[], object]) -> float:
        """The milliseconds that the host needs to launch `work` in a steady stream. No caller sees less."""
        return 0.0

    def measure(self, work: Callable[[], T]) -> tuple[T, float, int | None]:
        """The result of `work`, the milliseconds that it took, and the memory that it needed."""
        start = perf_counter()
        result = work()
        return result, (perf_counter() - start) * 1e3, None

    def flush_cache(self) -> None:
        # Reading leaves clean lines behind. Dirty ones would be written back during the timed call.
        if self._filler is None:
            self._filler = torch.ones(self._flush_bytes() // 4, device=self.name)
        self._filler.sum()

    def claim(self, claim: Claim) -> None:
        """Wait for a turn on a GPU, or give it up."""

    def is_in_use(self) -> bool:
        """By another program. Ask with an exclusive claim."""
        return False

    @contextmanager
    def hold(self, claim: Claim) -> Iterator[None]:
        """Keep a claim for a block, and then go back to the one before."""
        before, self._holding = self._holding, claim
        try:
            self.claim(claim)
            if claim != before:
                self._turn_ends = perf_counter() + _SHARED_TURN_SECONDS
            yield
            self.synchronize()
        finally:
            self._holding = before
            self.claim(before)

    def give_way(self) -> None:
        """Between two pieces of shared work, let those go first who are waiting to time something."""
        if self._holding == "shared" and perf_counter() > self._turn_ends:
            self.synchronize()
            self.claim("none")
            self.claim("shared")
            self._turn_ends = perf_counter() + _SHARED_TURN_SECONDS

    def share_memory(self, size: int) -> int:
        """A file descriptor for `size` bytes of this device's memory."""
        if (descriptor := _LIBC.memfd_create(b"arena", _SEALABLE_AND_NOT_INHERITED)) < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _NO_SHRINKING_OR_GROWING)
        return descriptor

    def map_memory(self, descriptor: int, size: int) -> Callable[[int, int], torch.Tensor]:
        """A function from an offset and a length to those bytes of the shared memory."""
        memory = mmap.mmap(descriptor, size)
        return lambda offset, length: torch.frombuffer(memory, dtype=torch.uint8, count=length, offset=offset)

    def cache_bytes(self) -> int:
        """The size of the last level of cache."""
        if self.name != "cpu":
            return torch.cuda.get_device_properties(self.name).L2_cache_size
        sizes = (path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
        return max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=32 * MIB)

    def _flush_bytes(self) -> int:
        return min(2 * self.cache_bytes(), 128 * MIB)
