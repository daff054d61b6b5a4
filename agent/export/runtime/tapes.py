"""Autograd's record of a kernel's forward pass, taken apart from the tensors that the pass saved.

A compiled graph must own what is saved: it frees it, computes it again under checkpointing, and fixes its address in a
CUDA graph. So a tape holds no memory, and its backward pass is handed the saved tensors again.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from agent.export.runtime.launchers import Tensors

_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_versions = itertools.count(1)


class _Entry(torch.autograd.Function):
    """Makes tensors need gradients. Leaves would be kept alive by the record."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, ...]:
        return tuple(tensors)


class Tape:
    def __init__(self, needs: Sequence[bool]) -> None:
        """`needs` says of each operand whether it gets a gradient."""
        self._needs, self._lock = needs, threading.Lock()
        self._saved: Tensors = []

    def record(self, function: Callable[[Tensors], Tensors], operands: Tensors) -> tuple[Tensors, Tensors]:
        """The function's results, and what it saved."""
        saved, operands = self._saved, [operand.data for operand in operands]
        # A fused optimiser changes weights without a new `_version`, on which a kernel may rely.
        torch._C._autograd._unsafe_set_version_counter(tuple(operands), (next(_versions),) * len(operands))

        def pack(tensor: torch.Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with _with_autograd(), saved_tensors_hooks(pack, saved.__getitem__):
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            tracked = _Entry.apply(anchor, list(itertools.compress(operands, self._needs)))
            self._entries, remaining = list(map(get_gradient_edge, tracked)), iter(tracked)
            results = function([next(remaining) if n else each for each, n in zip(operands, self._needs, strict=True)])
            self._exits = [get_gradient_edge(result) if result.requires_grad else None for result in results]
        taken = saved.copy()
        saved.clear()
        return [result.detach() for result in results], taken

    def gradients(self, saved: Tensors, upstream: Tensors) -> list[torch.Tensor | None]:
        """Of the operands that need one. `upstream` has a tensor for each of the first results."""
        pairs = [(edge, each) for edge, each in zip(self._exits, upstream, strict=False) if edge]
        if not pairs:
            return [None] * len(self._entries)
        exits, given = zip(*pairs, strict=True)
        # On this thread, since a CUDA graph's warm-up takes only its own thread's allocations into its pool.
        with self._lock, _with_autograd(), torch.autograd.set_multithreading_enabled(False):
            self._saved[:] = saved
            try:
                return list(torch.autograd.grad(exits, self._entries, given, retain_graph=True, allow_unused=True))
            finally:
                self._saved.clear()

    def can_replace(self, other: "Tape") -> bool:
        """Whether two passes on different values differ in nothing but the tensors that they saved."""
        ours, theirs = list(self._nodes()), list(other._nodes())
        if [node.name() for node in ours] != [node.name() for node in theirs]:
            return False
        states = ([getattr(node, "__dict__", None) for node in nodes] for nodes in (ours, theirs))
        return _is_alike(*states) and not any("CppNode" in node.name() for node in ours)  # C++ hides its state

    def _nodes(self) -> Iterator[Any]:
        seen, waiting = set(), [edge.node for edge in self._exits if edge]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions if following]
                yield node


def _is_alike(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or isinstance(first, torch.Tensor):
        return False
    if isinstance(first, dict):
        return _is_alike(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_alike, first, second))
    return _is_alike(vars(first), vars(second)) if hasattr(first, "__dataclass_fields__") else (first == second) is True


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Inside an operator the dispatcher may have switched it off, and inside a compiler its hooks."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in _AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


@dataclass(frozen=True)
class SavedView:
    """Where a saved tensor lies in one of some other tensors, its bases."""

    base: int | None  # None for an empty tensor
    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def within(self, bases: dict[int, torch.Tensor], device: torch.device) -> torch.Tensor:
        if self.base is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        base = bases[self.base]
        start = (base.storage_offset() * base.itemsize + self.offset) // self.dtype.itemsize
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, self.shape, self.stride)


def locate_saved(saved: Tensors, known: Tensors) -> tuple[list[SavedView], Tensors]:
    """Their views, and the bases that these need after the known ones. Each is a whole allocation, as bytes."""
    bases, views = list(known), []
    for tensor in saved:
        number = next((n for n, base in enumerate(bases) if _lies_in(tensor, base)), None) if tensor.numel() else None
        if number is None and tensor.numel():
            number = len(bases)
            bases.append(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
        offset = 0 if number is None else tensor.data_ptr() - bases[number].data_ptr()
        views.append(SavedView(number, offset, tensor.dtype, tuple(tensor.shape), tensor.stride()))
    return views, bases[len(known) :]


def _lies_in(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    def end(of: torch.Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(of.shape, of.stride(), strict=True))
        return of.data_ptr() + of.itemsize * (last + 1)

    same_storage = tensor.untyped_storage()._cdata == base.untyped_storage()._cdata
    return same_storage and base.data_ptr() <= tensor.data_ptr() and end(tensor) <= end(base)
