"""A template is a nest of tuples, lists, dictionaries and plain values, with a Layout in place of each tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
ALIGNMENT = 64  # kernels are verified on aligned tensors, and may rely on that


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    device: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def fits(self, value: Any) -> bool:
        if type(value) not in PLAIN_TENSORS or value.layout != torch.strided or value.is_nested:
            return False
        alike = value.dtype == self.dtype and value.device.type == self.device and value.shape == self.shape
        return alike and self._has_strides(value)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def conform(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._has_strides(tensor) and not tensor.data_ptr() % ALIGNMENT:
            return tensor
        return self.empty(tensor.device).copy_(tensor)

    def _has_strides(self, tensor: torch.Tensor) -> bool:
        if tensor.stride() == self.stride:
            return True
        return all(size < 2 or tensor.stride(dim) == self.stride[dim] for dim, size in enumerate(self.shape))


def matches(value: Any, template: Any) -> bool:
    if isinstance(template, Layout):
        return template.fits(value)
    if isinstance(template, dict):
        alike = isinstance(value, dict) and len(value) == len(template)
        return alike and all(key in value and matches(value[key], part) for key, part in template.items())
    if isinstance(template, (tuple, list)):
        alike = isinstance(value, (tuple, list)) and len(value) == len(template)
        return alike and all(matches(value[index], part) for index, part in enumerate(template))
    return isinstance(value, type(template)) and value == template


def gather(value: Any, template: Any) -> list[Any]:
    """What stands in the places of the template's layouts."""
    if isinstance(template, Layout):
        return [value]
    if isinstance(template, dict):
        return [leaf for key, part in template.items() for leaf in gather(value[key], part)]
    if isinstance(template, (tuple, list)):
        return [leaf for index, part in enumerate(template) for leaf in gather(value[index], part)]
    return []


def fill(template: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(template, Layout):
        return next(tensors)
    if isinstance(template, dict):
        return {key: fill(part, tensors) for key, part in template.items()}
    if isinstance(template, (tuple, list)):
        return type(template)([fill(part, tensors) for part in template])
    return template


def layouts_in(template: Any) -> list[Layout]:
    return gather(template, template)


def made_up(layout: Layout, device: torch.device) -> torch.Tensor:
    """Values that any operator can take."""
    tensor = layout.empty(device)
    dense = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1])
    if tensor.is_floating_point():
        dense.uniform_(generator=torch.Generator(device).manual_seed(0))
    else:
        dense.fill_(tensor.dtype == torch.bool)
    return tensor
