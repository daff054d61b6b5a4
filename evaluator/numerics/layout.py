"""Where tensors lie in memory: slices with gaps, expanded tensors, and tensors that share a storage."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_of(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    """The same for views of one storage that have one type."""
    return tensor.untyped_storage()._cdata, tensor.dtype


def reach(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it starts its storage, and has neither gaps nor overlaps."""
    dense = reach(tensor.shape, tensor.stride()) == tensor.numel() and distinct(tensor).shape == tensor.shape
    return dense and not tensor.storage_offset()


def shares_storage(tensors: Sequence[torch.Tensor]) -> bool:
    return len(set(map(storage_of, tensors))) < len(tensors)


def distinct(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which no element occurs twice, so that it can be written to."""
    if not tensor.numel():
        return tensor
    tensor = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
    covered = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < covered:  # overlapping windows, as from unfold()
            return tensor.as_strided([reach(tensor.shape, tensor.stride())], [1])
        covered += (size - 1) * step
    return tensor


def map_keeping_layout(function: Callable[[torch.Tensor], torch.Tensor], nest: Any, separate: bool = False) -> Any:
    """Apply `function` to each tensor's values, in order. The results have the strides and offsets of the originals.

    They also share storage as the originals do, unless `separate`. Where they overlap, the last one's values win.
    """
    users = Counter(map(storage_of, tensors_of(nest)))
    storages: dict[object, torch.Tensor] = {}
    numbers = count()

    def change(tensor: torch.Tensor) -> torch.Tensor:
        if is_plain(tensor) and users[storage_of(tensor)] == 1:
            return function(tensor)
        values = function(distinct(tensor))
        key = next(numbers) if separate else storage_of(tensor)
        if key not in storages:
            storages[key] = values.new_zeros(tensor.untyped_storage().nbytes() // tensor.itemsize)
        changed = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        distinct(changed).copy_(values)
        return changed

    return tree_map_only(torch.Tensor, change, nest)


def aliases(
    outputs: Sequence[torch.Tensor], earlier: Sequence[torch.Tensor], inputs: Any, weights: Mapping[str, torch.Tensor]
) -> list[tuple[int, str]]:
    """Each output's index with each thing that writing to it would change. `earlier` is the last call's outputs."""
    lasting = [(f"input {index}", tensor) for index, tensor in enumerate(tensors_of(inputs))]
    lasting += [("a parameter or buffer", weight) for weight in weights.values()]
    found = []
    for index, output in enumerate(outputs):
        names = [name for name, other in lasting if overlap(output, other)]
        if names or any(overlap(output, other) for other in earlier):  # views of what lasts alias across calls too
            names.append("an earlier call's output")
        names += [f"output {before}" for before in range(index) if overlap(output, outputs[before])]
        found += [(index, name) for name in dict.fromkeys(names)]
    return found


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they have a byte in common. Interleaved slices of one buffer have none."""
    if first.device != second.device or not (first.numel() and second.numel()):
        return False
    (a, a_end), (b, b_end) = _addresses(first), _addresses(second)
    if max(a, b) >= min(a_end, b_end):
        return False
    if a == b:
        return True
    marks = torch.zeros(max(a_end, b_end) - min(a, b), dtype=torch.bool, device=first.device)

    def bytes_of(tensor: torch.Tensor, address: int) -> torch.Tensor:
        strides = [step * tensor.itemsize for step in tensor.stride()]
        return marks.as_strided([*tensor.shape, tensor.itemsize], [*strides, 1], address - min(a, b))

    bytes_of(first, a).fill_(True)
    return bool(bytes_of(second, b).any())


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    # Unlike data_ptr(), this keeps the copy-on-write mark by which a kernel may watch its weights.
    storage = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    start = storage + tensor.storage_offset() * tensor.itemsize
    return start, start + reach(tensor.shape, tensor.stride()) * tensor.itemsize
