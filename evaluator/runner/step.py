"""A training step, as the reference, the baselines and a candidate all take it.

A step is still one call with a list of results, so trials, tolerances and timing apply to it as they are. Its results
are the outputs, then the gradients, then the buffers that it updates. Each process draws the upstream gradients from
the call's seed, before the clock starts.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from evaluator.facts import TensorInfo
from evaluator.numerics.layout import tensors_of
from evaluator.numerics.tensors import flatten

Leaf = int | str  # an input's number among the tensors, or a parameter's name
Forward = Callable[..., list[torch.Tensor]]


class Upstream(Enum):
    """How the upstream gradients lie in memory. A call that wants another than the first ends its inputs with it."""

    DENSE = "dense"  # as their outputs do
    STRIDED = "strided"
    EXPANDED = "expanded"

    @classmethod
    def split_off(cls, inputs: list[Any]) -> tuple[list[Any], "Upstream"]:
        return (inputs[:-1], inputs[-1]) if inputs and isinstance(inputs[-1], cls) else (inputs, cls.DENSE)


@dataclass(frozen=True)
class Step:
    """What a problem's training step gives, in the reference's names."""

    outputs: list[TensorInfo]
    differentiable: list[int]  # the outputs that get an upstream gradient
    leaves: list[Leaf]  # what a gradient reaches
    buffers: list[str]  # those that the forward pass updates

    @property
    def gradients(self) -> range:
        """Their places among the results."""
        return range(len(self.outputs), len(self.outputs) + len(self.leaves))

    @property
    def names(self) -> list[str]:
        """Of the results after the outputs."""
        gradients = [f"The gradient of {leaf_name(leaf)}" for leaf in self.leaves]
        return gradients + [f"The updated buffer `{name}`" for name in self.buffers]

    def upstream(self, seed: int, layout: Upstream, device: str) -> dict[int, torch.Tensor]:
        generator = torch.Generator(device).manual_seed(seed + 1)
        return {index: _draw(self.outputs[index], layout, generator) for index in self.differentiable}


def leaf_name(leaf: Leaf) -> str:
    return f"input {leaf}" if isinstance(leaf, int) else f"`{leaf}`"


def _draw(like: TensorInfo, layout: Upstream, generator: torch.Generator) -> torch.Tensor:
    shape, dtype, device = like.shape, getattr(torch, like.dtype), generator.device
    if layout is Upstream.EXPANDED:  # as from a sum or a mean over all but the channels
        shape = [size if dim == 1 else 1 for dim, size in enumerate(shape)]
    values = torch.randn(shape, generator=generator, device=device, dtype=torch.promote_types(dtype, torch.float32))
    if values.numel() == 1:  # it scales every gradient, so it is near neither 0 nor 1
        values = values.sgn() * (1.5 + values.abs().clamp(max=1))
    if layout is Upstream.EXPANDED:
        return values.to(dtype).expand(like.shape)
    if layout is Upstream.STRIDED:  # as from a cat and a transpose
        wider = torch.full([*reversed(shape), 2], math.nan, dtype=dtype, device=device)
        return wider[..., 1].permute(list(reversed(range(len(shape))))).copy_(values)
    return torch.empty_strided(shape, like.stride, dtype=dtype, device=device).copy_(values)


class _FromEarlierLayer(torch.autograd.Function):
    """The same memory, but no leaf, so that a model may overwrite it as it may an activation."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:  # type: ignore[override]
        return gradient


class ForwardPass:
    """One whose backward pass is yet to come. Of the inputs, those among `wanted` need gradients."""

    def __init__(
        self, forward: Forward, inputs: list[Any], parameters: Mapping[str, torch.Tensor], wanted: Collection[Leaf]
    ) -> None:
        self.leaves: dict[Leaf, torch.Tensor] = {
            name: weight for name, weight in parameters.items() if name in wanted and weight.requires_grad
        }
        numbers = itertools.count()

        def track(tensor: torch.Tensor) -> torch.Tensor:
            if (number := next(numbers)) not in wanted:
                return tensor
            self.leaves[number] = tensor.detach().requires_grad_()
            return _FromEarlierLayer.apply(self.leaves[number])

        with torch.enable_grad():
            self.outputs = forward(*tree_map_only(torch.Tensor, track, inputs))

    @classmethod
    def of_all(cls, forward: Forward, inputs: list[Any], parameters: Mapping[str, torch.Tensor]) -> "ForwardPass":
        floats = [number for number, each in enumerate(tensors_of(inputs)) if _can_have_gradient(each)]
        return cls(forward, inputs, parameters, [*floats, *parameters])

    def ones(self) -> dict[int, torch.Tensor]:
        """Upstream gradients for when their values don't matter."""
        return {index: torch.ones_like(output) for index, output in enumerate(self.outputs) if output.requires_grad}

    def gradients(self, upstream: Mapping[int, torch.Tensor]) -> dict[Leaf, torch.Tensor]:
        """Of the leaves that one reaches."""
        outputs, given = self._roots(upstream)
        if not (outputs and self.leaves):
            return {}
        found = torch.autograd.grad(outputs, list(self.leaves.values()), given, allow_unused=True)
        return {leaf: gradient for leaf, gradient in zip(self.leaves, found, strict=True) if gradient is not None}

    def accumulate(self, upstream: Mapping[int, torch.Tensor]) -> None:
        """Into each leaf's `.grad`."""
        torch.autograd.backward(*self._roots(upstream))

    def _roots(self, upstream: Mapping[int, torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        live = [index for index in upstream if self.outputs[index].requires_grad]
        return [self.outputs[index] for index in live], [upstream[index].to(self.outputs[index]) for index in live]


def call_once(model: nn.Module, inputs: list[Any], backward: bool) -> list[torch.Tensor]:
    """For what a call compiles or costs. Returns its outputs, and with `backward` its gradients too."""
    if not backward:
        return flatten(model(*inputs))[0]
    done = ForwardPass.of_all(lambda *given: flatten(model(*given))[0], inputs, dict(model.named_parameters()))
    return [*done.outputs, *done.gradients(done.ones()).values()]


def _can_have_gradient(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_complex()


@contextmanager
def noting_saved() -> Iterator[list[torch.Tensor]]:
    """Lists what the forward passes within save for their backward passes."""
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


def apart_from(tensors: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """One of the tensors for each storage that none of the others has."""
    known = {tensor.untyped_storage()._cdata for tensor in others}
    found = {tensor.untyped_storage()._cdata: tensor for tensor in tensors}
    return [tensor for storage, tensor in found.items() if storage not in known]
