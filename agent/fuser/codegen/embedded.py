"""Functions that are copied into generated modules. The fuser calls them too, for the values to compare with."""

import inspect
import re
from typing import Any

import torch


def _describe(value: Any, placed: bool = True) -> Any:
    """What must stay the same about an argument: of a tensor, all but its values and its layout."""
    if isinstance(value, torch.Tensor):
        return value.device.type if placed else "any", value.dtype, tuple(value.shape)
    if isinstance(value, (list, tuple, dict)):
        return [_describe(item, placed) for item in (value.items() if isinstance(value, dict) else value)]
    return value if type(value) in (int, float, str) else re.sub(r" at 0x\w+", "", repr(value))


def _describe_arguments(kind: type[torch.nn.Module], /, *arguments: Any, **named: Any) -> Any:
    bound = inspect.signature(kind.__init__).bind(None, *arguments, **named)
    bound.apply_defaults()
    return _describe(list(bound.arguments.values())[1:], placed=False)


def _layouts(inputs: Any) -> list[Any]:
    """Each tensor's strides, and the first tensor that shares its memory."""
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return [(tensor.stride(), storages.index(storage)) for tensor, storage in zip(tensors, storages, strict=True)]
