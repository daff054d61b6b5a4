"""The memory that the judge shares with a contender: inputs go in, outputs come out, and nothing is pickled back."""

from dataclasses import dataclass

import torch

from evaluator.device.base import Device
from evaluator.facts import TensorInfo

_GUARD = 512  # bytes around each slot, which also keeps slots aligned as an allocator would
POISON = 0xFF  # a NaN in every float type


@dataclass(frozen=True)
class Slot:
    offset: int
    info: TensorInfo

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.info.dtype)

    @property
    def size(self) -> int:
        return self.info.numel * self.dtype.itemsize

    @property
    def next_offset(self) -> int:
        return self.offset + (self.size // _GUARD + 2) * _GUARD


def lay_out(infos: list[TensorInfo]) -> list[Slot]:
    slots: list[Slot] = []
    for info in infos:
        slots.append(Slot(slots[-1].next_offset if slots else _GUARD, info))
    return slots


class SharedMemory:
    def __init__(self, device: Device, descriptor: int, size: int) -> None:
        self.descriptor, self.size = descriptor, size
        self._device = device
        self._window = device.map_memory(descriptor, size)

    def view(self, slot: Slot) -> torch.Tensor:
        if not slot.size:
            return torch.empty(slot.info.shape, dtype=slot.dtype, device=self._device.name)
        tensor = torch.empty(0, dtype=slot.dtype, device=self._device.name)
        return tensor.set_(self._window(slot.offset, slot.size).untyped_storage(), 0, slot.info.shape, slot.info.stride)

    def poison(self, end: int) -> None:
        self._window(0, end).fill_(POISON)

    def guards_intact(self, slot: Slot) -> bool:
        guards = (self._window(offset, _GUARD) for offset in (slot.offset - _GUARD, slot.offset + slot.size))
        return all(bool((guard == POISON).all()) for guard in guards)
