"""An NVIDIA GPU, through the driver bindings that CUDA builds of torch depend on."""

import ctypes
import os
import stat
import statistics
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from time import perf_counter
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from cuda.bindings import driver

from evaluator.device.base import Device
from evaluator.device.gpu_lock import Claim, GpuLock
from evaluator.errors import MachineError
from evaluator.limits import MIB

T = TypeVar("T")

_PAGE = 2 * MIB
_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_IPC_HANDLE_BYTES = 64
_CONTEXT_EVENTS_SINCE = 12050
_CYCLES_A_MILLISECOND = 1_900_000  # at a typical clock rate
_LAUNCHES_TIMED = 6
_KERNELS_IN_A_RUN = 100
_BAD_ACCESS = "A kernel used an illegal address. Check its indexing, bounds and alignment."


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error: {status.name}. {_BAD_ACCESS if 'ADDRESS' in status.name else ''}".strip())
    return values[0] if values else None


class Gpu(Device):
    # A process that has just been woken launches slowly, and a busy host more slowly still.
    lead_in_ms = 1.5

    def __init__(self, name: str) -> None:
        super().__init__(name)
        torch.cuda.set_device(name)
        torch.cuda.synchronize()  # makes the context
        self._index = torch.cuda.current_device()
        self.identity = str(torch.cuda.get_device_properties(self._index).uuid)
        self._context = _checked(driver.cuCtxGetCurrent())
        self._context_events = _checked(driver.cuDriverGetVersion()) >= _CONTEXT_EVENTS_SINCE
        self._start, self._done, self._end = (_checked(driver.cuEventCreate(0)) for _ in range(3))
        self._idle = torch.cuda._sleep
        self._exported: dict[bytes, Any] = {}  # addresses by IPC handle

    def synchronize(self) -> None:
        _checked(driver.cuCtxSynchronize())

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def memory_in_use(self) -> int:
        return torch.cuda.memory_allocated()

    def spread_threads(self, pid: int) -> None:
        """One thread launches the kernels."""

    def lead_in(self) -> None:
        """Keep the GPU busy while the next call is launched, as a model's earlier layers would."""
        if self._context_events:
            self._idle(int(self.lead_in_ms * _CYCLES_A_MILLISECOND))

    def launch_time(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(_LAUNCHES_TIMED):
            start = perf_counter()
            work()
            times.append((perf_counter() - start) * 1e3)
        self.synchronize()
        return min(times)

    def measure(self, work: Callable[[], T]) -> tuple[T, float, int | None]:
        """Every stream waits for the start, and the end waits for every stream."""
        stream = torch.cuda.current_stream().cuda_stream
        torch.cuda.reset_peak_memory_stats()
        before = self.memory_in_use()
        if self._context_events:
            _checked(driver.cuEventRecord(self._start, stream))
            _checked(driver.cuCtxWaitEvent(self._context, self._start))
            result = work()
            _checked(driver.cuCtxRecordEvent(self._context, self._done))
            _checked(driver.cuStreamWaitEvent(stream, self._done, 0))
        else:
            _checked(driver.cuEventRecord(self._start, stream))
            result = work()
            self.synchronize()
        _checked(driver.cuEventRecord(self._end, stream))
        self.synchronize()
        driver.cuCtxResetPersistingL2Cache()  # pinned lines would outlast the flush; some GPUs have none
        milliseconds = _checked(driver.cuEventElapsedTime(self._start, self._end))
        return result, milliseconds, torch.cuda.max_memory_allocated() - before

    def claim(self, claim: Claim) -> None:
        self._turns.claim(claim)

    @cached_property
    def _turns(self) -> GpuLock:
        return GpuLock(self.identity)

    def is_in_use(self) -> bool:
        """A GPU slices its time among programs, so another one at work leaves gaps in a run of equal kernels.

        The driver's list of processes would not do: it has idle ones too, under ids from outside any container.
        """

        def has_gaps() -> bool:
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(_KERNELS_IN_A_RUN)]
            self.lead_in()
            for mark in marks:
                self.flush_cache()
                mark.record()
            self.synchronize()
            steps = [first.elapsed_time(second) for first, second in pairwise(marks)]
            return statistics.mean(steps) > 1.15 * statistics.median(steps)

        return all(has_gaps() for _ in range(3))  # a host that stalls leaves a gap too, but not every time

    def share_memory(self, size: int) -> int:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _DESCRIPTOR
        self._locate(properties.location)
        try:
            handle = _checked(driver.cuMemCreate(_whole_pages(size), properties, 0))
            return int(_checked(driver.cuMemExportToShareableHandle(handle, _DESCRIPTOR, 0)))
        except RuntimeError as refusal:
            try:
                return self._share_by_ipc_handle(_whole_pages(size))
            except RuntimeError as error:
                raise MachineError(
                    f"Can't share {size // MIB} MiB of GPU memory between processes, as a file descriptor ({refusal}) "
                    f"or as an IPC handle ({error}). Free some GPU memory, update the driver, or use --device cpu."
                ) from None

    def _share_by_ipc_handle(self, size: int) -> int:
        """For drivers that export no file descriptors, as on WSL2. The descriptor is then a file with the handle."""
        address = _checked(driver.cuMemAlloc(size))
        handle = _checked(driver.cuIpcGetMemHandle(address))
        content = ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)
        descriptor = super().share_memory(_IPC_HANDLE_BYTES)
        os.pwrite(descriptor, content, 0)
        self._exported[content] = address
        return descriptor

    def map_memory(self, descriptor: int, size: int) -> Callable[[int, int], torch.Tensor]:
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and status.st_size == _IPC_HANDLE_BYTES:
            base = self._open_ipc_handle(os.pread(descriptor, _IPC_HANDLE_BYTES, 0))
        else:
            base = self._map_descriptor(descriptor, _whole_pages(size))

        def window(offset: int, length: int) -> torch.Tensor:
            interface = {"shape": (length,), "typestr": "|u1", "data": (int(base) + offset, False), "version": 2}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.name)

        return window

    def _open_ipc_handle(self, content: bytes) -> Any:
        if content in self._exported:  # a process can't open its own handle
            return self._exported[content]
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), content, _IPC_HANDLE_BYTES)
        return _checked(driver.cuIpcOpenMemHandle(handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))

    def _map_descriptor(self, descriptor: int, size: int) -> Any:
        handle = _checked(driver.cuMemImportFromShareableHandle(os.dup(descriptor), _DESCRIPTOR))
        base = _checked(driver.cuMemAddressReserve(size, _PAGE, 0, 0))
        _checked(driver.cuMemMap(base, size, 0, handle, 0))
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        _checked(driver.cuMemSetAccess(base, size, [access], 1))
        return base

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._index

    def _flush_bytes(self) -> int:
        return 5 * torch.cuda.get_device_properties(self._index).L2_cache_size


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
