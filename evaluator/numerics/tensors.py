"""Small helpers for tensors and nests of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from evaluator.facts import TensorInfo

_PIECE = 2**23


def info(tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(shape=list(tensor.shape), stride=list(tensor.stride()), dtype=str(tensor.dtype).split(".")[1])


def dense_info(tensor: torch.Tensor) -> TensorInfo:
    """The tensor's layout, with any gaps and overlaps taken out."""
    return info(torch.empty_like(tensor, device="meta"))


def at_least_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def flatten(value: Any) -> tuple[list[torch.Tensor], str]:
    """The tensors in an output, and a text that is the same for outputs of the same structure."""
    if isinstance(value, torch.Tensor):
        return [value], "Tensor"
    if isinstance(value, Mapping):
        parts = [(f"{key!r}: ", flatten(value[key])) for key in sorted(value, key=repr)]
    elif isinstance(value, tuple | list):
        parts = [("", flatten(item)) for item in value]
    else:
        return [], repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    text = ", ".join(key + structure for key, (_, structure) in parts)
    tensors = [tensor for _, (found, _) in parts for tensor in found]
    return tensors, f"{{{text}}}" if isinstance(value, Mapping) else f"({text})"


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces of tensors of one shape, small enough that work on them needs little memory."""
    return zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors), strict=True)


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that cut a tensor into such pieces and keep its dimensions."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    step = max(1, _PIECE // max(1, row))
    for start in range(0, shape[0], step):
        for rest in blocks(shape[1:]) if row > _PIECE else [()]:
            yield slice(start, min(start + step, shape[0])), *rest


def take(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The values at flat positions, for fp8 too."""
    return _as_bytes(tensor).take(positions).view(tensor.dtype)


def put(tensor: torch.Tensor, positions: torch.Tensor, values: torch.Tensor) -> None:
    _as_bytes(tensor).put_(positions, _as_bytes(values))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def sample(tensor: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """Flat positions to look at: all of them, or `count` random ones."""
    if tensor.numel() <= count:
        return torch.arange(tensor.numel(), device=tensor.device)
    return torch.randint(tensor.numel(), (count,), generator=generator, device=tensor.device)
