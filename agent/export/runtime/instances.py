"""An instance of a kernel's ModelNew that computes with the caller's weights."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from agent.graph.blocks import Block, Layout, load_source, memory_order, weights_of
from agent.graph.capture import tensors_in

ALIGNMENT = 64  # kernels are verified on aligned tensors, and may rely on that


def in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Dense and aligned, with its dimensions in that order in memory. It is copied only if it is not."""
    if tensor.permute(order).is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _as_verified(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    if layout.is_dense:
        return in_order(tensor, memory_order(layout.stride))
    if tensor.stride() == layout.stride and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    copy = torch.empty_strided(layout.shape, layout.stride, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None) if step else slice(1) for step in layout.stride)  # an expanded dimension is written once
    copy[once].copy_(tensor[once])
    return copy


class Instance:
    """Weights can change without a trace: through `.data`, a fused optimiser or batch norm's updates. So a call gives
    the module its weights anew, with a new `_version`, and afterwards takes away whatever the module has kept. That
    also leaves nothing behind in the memory of a CUDA graph."""

    def __init__(self, block: Block, source: str, renamed: dict[str, str]) -> None:
        self._block, self._lock = block, threading.Lock()
        with torch.inference_mode(False):
            self._module = block.construct(lambda: load_source(source).ModelNew).to(block.device)
        own = weights_of(self._module)
        self._partners = {
            name: own[renamed.get(name, name)] for name in block.free_weights if renamed.get(name, name) in own
        }
        self._orders = {name: memory_order(partner.stride()) for name, partner in self._partners.items()}
        self._own_names = {name: renamed.get(name, name) for name in self._partners}
        for name in self._partners.keys() & block.pattern.used:  # each call brings these, so they need no memory
            self._partners[name].data = self._partners[name].new_zeros(()).expand(self._partners[name].shape)
        self._frozen = False
        self._remember()

    def freeze(self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor]) -> None:
        """From now on it keeps these weights, and what this one call derives from them."""
        self._frozen = True
        vars(self._module)["frozen_weights"] = True  # the fuser's kernels then stop watching for writes
        self._bind(weights)
        self._call(inputs)
        self._remember()

    def __call__(self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        with self._lock:
            idle = {} if self._frozen else {name: partner.data for name, partner in self._partners.items()}
            try:
                if not self._frozen:
                    self._bind(weights)
                return self._call(inputs)
            finally:
                for name, data in idle.items():
                    self._partners[name].data = data
                self._forget()

    def conformed(self, name: int | str, tensor: torch.Tensor) -> torch.Tensor:
        """An input or a weight, as the module was given it when it was verified."""
        if isinstance(name, int):
            return _as_verified(tensor, self._block.signature.layouts[name])
        if name not in self._partners:
            return tensor
        return in_order(tensor.reshape(self._partners[name].shape), self._orders[name])

    def tracked(self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """A call that autograd can follow, back to these very inputs and weights. They must be `conformed`."""
        own = {self._own_names[name]: weight for name, weight in weights.items() if name in self._partners}
        arguments = tuple(self._block.signature.arguments(inputs))
        with self._lock:
            try:
                return tensors_in(torch.func.functional_call(self._module, own, arguments))
            finally:
                self._forget()

    def _forget(self) -> None:
        for attributes, remembered in self._attributes:
            attributes.clear()
            attributes.update(_copied(remembered))

    def _bind(self, weights: dict[str, torch.Tensor]) -> None:
        for name in weights.keys() & self._partners.keys():
            partner = self._partners[name]
            partner.data = _ordinary(self.conformed(name, weights[name]))
            torch.autograd.graph.increment_version(partner)

    def _call(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        signature = self._block.signature
        given = list(map(_as_verified, inputs, signature.layouts))
        outputs = tensors_in(self._module(*signature.arguments(given)))
        for number in self._block.pattern.updated:
            if given[number] is not inputs[number]:
                inputs[number].copy_(given[number])
        return outputs

    def _remember(self) -> None:
        self._attributes = [(vars(module), _copied(vars(module))) for module in self._module.modules()]


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) in (dict, list) else value for name, value in attributes.items()}


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that has a `_version`, which one made in inference mode lacks."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
