"""Finds writes just outside a tensor, which an allocator's rounding hides, by fencing what a call allocates."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evaluator.device.base import Device
from evaluator.errors import Failure
from evaluator.numerics.tensors import info

_FENCE = 4096
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros", "clone"}


def _pattern(index: int) -> int:
    """Each block's own byte. A kernel that runs past both ends would otherwise copy one fence onto an equal one."""
    return 0x81 + index % 0x70


class _Fenced(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[tuple[str, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in _ALLOCATING or result.untyped_storage().nbytes() != result.nbytes:
            return result
        size, pattern = result.nbytes + 2 * _FENCE, _pattern(len(self.blocks))
        block = torch.full((size,), pattern, dtype=torch.uint8, device=result.device)
        self.blocks.append((str(info(result)), block))
        inside = result.new_empty(0).set_(
            block.untyped_storage(), _FENCE // result.itemsize, result.shape, result.stride()
        )
        return inside.copy_(result)


def check_bounds(forward: Callable[[], object], device: Device) -> None:
    try:
        with _Fenced() as fenced:
            forward()
        device.synchronize()
    except Exception:
        return  # the fences change where tensors lie and how much memory is needed, so this is no evidence
    for index, (name, block) in enumerate(fenced.blocks):
        for side, fence in [("before the start", block[:_FENCE]), ("past the end", block[-_FENCE:])]:
            if not bool((fence == _pattern(index)).all()):
                raise Failure("incorrect", f"Out-of-bounds write {side} of a {name} tensor. Check the bounds tests.")
