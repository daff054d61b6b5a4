"""The memory that the judge shares with a runner: inputs go in, outputs come out, and nothing is pickled back."""

from dataclasses import dataclass

import torch

from evaluator.device.base import Device
from evaluator.facts import TensorInfo

_GUARD = 512  # bytes around each slot, which also keeps slots aligned as an allocator would
POISON = 0xFF  # a NaN in every float type


@dataclass(frozen=True)
class Slot:
    """A tensor's place: a storage of `size` bytes at `offset`, in which it starts at element `start`."""

    offset: int
    size: int
    info: TensorInfo
    start: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.info.dtype)

    @property
    def next_offset(self) -> int:
        return self.offset + (self.size // _GUARD + 2) * _GUARD


def lay_out(infos: list[TensorInfo], after: int = 0) -> list[Slot]:
    """Slots for dense tensors, one after another."""
    slots: list[Slot] = []
    for info in infos:
        size = info.numel * getattr(torch, info.dtype).itemsize
        slots.append(Slot(slots[-1].next_offset if slots else max(after, _GUARD), size, info))
    return slots


def lay_out_like(tensors: list[torch.Tensor], separate: bool = False) -> list[Slot]:
    """Slots with the tensors' own strides and offsets, which share storage as they do unless `separate`."""
    slots: list[Slot] = []
    offsets: dict[object, int] = {}
    for index, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        free = max((slot.next_offset for slot in slots), default=_GUARD)
        offset = offsets.setdefault(index if separate else storage._cdata, free)
        info = TensorInfo(shape=list(tensor.shape), stride=list(tensor.stride()), dtype=str(tensor.dtype).split(".")[1])
        slots.append(Slot(offset, storage.nbytes(), info, int(tensor.storage_offset())))
    return slots


class SharedMemory:
    """One process's mapping of the block."""

    def __init__(self, device: Device, descriptor: int, size: int) -> None:
        self.descriptor, self.size = descriptor, size
        self._device = device
        self._window = device.map_memory(descriptor, size)

    def view(self, slot: Slot) -> torch.Tensor:
        if not slot.size:
            return torch.empty(slot.info.shape, dtype=slot.dtype, device=self._device.name)
        tensor = torch.empty(0, dtype=slot.dtype, device=self._device.name)
        return tensor.set_(self.storage(slot).untyped_storage(), slot.start, slot.info.shape, slot.info.stride)

    def storage(self, slot: Slot) -> torch.Tensor:
        """The slot's bytes, with any gaps."""
        return self._window(slot.offset, slot.size)

    def poison(self, end: int) -> None:
        self._window(0, end).fill_(POISON)

    def guards_intact(self, slot: Slot) -> bool:
        guards = (self._window(offset, _GUARD) for offset in (slot.offset - _GUARD, slot.offset + slot.size))
        return all(bool((guard == POISON).all()) for guard in guards)
