"""A site is one swap in one module. It runs the kernel only under the conditions that were verified."""

import hashlib
import itertools
import warnings
import weakref
from contextlib import nullcontext
from typing import Any

import torch

from agent.export.runtime.chains import Forward, Unpatched
from agent.export.runtime.layouts import PLAIN_TENSORS, fill, gather, layouts_in, made_up
from agent.export.runtime.swaps import Swap, allows_tf32, architecture_of, tensor_digest
from agent.export.runtime.twins import can_share, construct_twin, give_weights

Tensors = list[torch.Tensor]

SITES: "weakref.WeakValueDictionary[str, Site]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class FallbackWarning(UserWarning):
    """The original forward runs instead of a fused kernel."""


def warn_once(reason: str, warned: set[str]) -> None:
    if reason not in warned:
        warnings.warn(f"Running the original forward, because {reason}.", FallbackWarning, stacklevel=1)
        warned.add(reason)


class Site:
    def __init__(self, swap: Swap, owner: torch.nn.Module, original: Forward, warned: set[str]) -> None:
        self.swap, self.kernel, self.owner, self.original, self.warned = swap, swap.kernel, owner, original, warned
        self.inputs, self.outputs = layouts_in(swap.kernel.inputs), layouts_in(swap.kernel.outputs)
        # torch.compile's cache tells sites apart by this alone.
        self.key = f"{hashlib.sha256(repr(self.outputs).encode()).hexdigest()[:12]}-{next(_numbers)}"
        SITES[self.key] = self

        def place(path: str) -> tuple[torch.nn.Module, str]:
            parent, _, name = path.rpartition(".")
            return owner.get_submodule(parent), name

        members = {path: owner.get_submodule(path) for path in swap.outlines}
        self.modes = [(members[path], outline.training) for path, outline in swap.outlines.items()]
        self.slots = [place(path) for path in swap.weights]
        self._links = [(*place(path), member) for path, member in members.items() if path]
        self._settings = [
            (
                vars(member),
                {name: value for name, value in vars(member).items() if name in swap.outlines[path].settings},
            )
            for path, member in members.items()
        ]
        self._twin: torch.nn.Module | None = None
        self._captured: list[torch.nn.Module] = []  # a CUDA graph reads their memory for as long as it lives
        self._state: object = None
        self._held: Tensors = []  # so that no other weight can come to lie at the same address
        self._trouble, self._agrees = "", False

    def weights(self) -> Tensors:
        return [getattr(member, name) for member, name in self.slots]

    def expect_new_weights(self) -> None:
        """Training can change weights without a trace, through `.data` or a fused optimiser."""
        self._state = None

    def obstacle(self, weights: Tensors, device: torch.device) -> str:
        """Why the kernel can't run now. If it can, the twin is ready."""
        kernel, on_gpu = self.kernel, device.type == "cuda"
        for parent, name, member in self._links:
            if parent._modules.get(name) is not member:
                return "a layer was replaced after patch()"
            if member._forward_hooks or member._forward_pre_hooks or "forward" in vars(member):
                return "a layer inside the kernel has a hook"
        if not all(known.items() <= present.items() for present, known in self._settings):
            return "a layer's settings were changed after patch()"
        for operator, allowed in kernel.tf32.items():
            if allows_tf32(operator, device) != allowed:
                return f"the kernel was verified with TF32 {'on' if allowed else 'off'} for {operator}"
        if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or _has_tangents():
            return "the model is being traced or transformed"
        if on_gpu and not kernel.any_stream and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
            return "the kernel can launch only on the default stream"
        capturing = on_gpu and torch.cuda.is_current_stream_capturing()
        state = device, [_mark(weight, name in kernel.updated) for name, weight in zip(kernel.weights, weights)]  # noqa: B905
        if state != self._state:
            if capturing:
                return "the model was not called with these weights before this CUDA graph's capture"
            self._trouble, self._state = self._prepare(weights, device), state
        if capturing and self._twin is not None and self._twin not in self._captured:
            self._captured.append(self._twin)
        return self._trouble

    def fused(self, inputs: Tensors) -> Tensors:
        assert self._twin is not None
        with _on(inputs[0].device), torch.no_grad():
            given = (layout.conform(tensor) for layout, tensor in zip(self.inputs, inputs, strict=True))
            return self._conformed(gather(self._twin(*fill(self.kernel.inputs, given)), self.kernel.outputs))

    def plain(self, inputs: Tensors, weights: Tensors) -> Tensors:
        state = {f"owner.{path}": weight for path, weight in zip(self.swap.weights, weights, strict=True)}
        args, kwargs = fill(self.swap.call, iter(inputs))
        with torch.no_grad():
            output = torch.func.functional_call(Unpatched(self.owner, self.original), state, args, kwargs)
            return self._conformed(gather(output, self.swap.returns))

    def _conformed(self, outputs: Tensors) -> Tensors:
        return [layout.conform(tensor) for layout, tensor in zip(self.outputs, outputs, strict=True)]

    def _prepare(self, weights: Tensors, device: torch.device) -> str:
        kernel = self.kernel
        if (architecture := architecture_of(device)) != kernel.architecture:
            return f"the kernel was verified on {kernel.architecture}, and this is {architecture}"
        if difference := self.swap.difference(self.owner, any_kind=True):
            return difference
        for (name, layout), weight in zip(kernel.weights.items(), weights, strict=True):
            if not layout.fits(weight) or (layout.device == device.type and weight.device != device):
                return "the weights' shapes, types, layouts or devices are not those that were verified"
            if name in kernel.updated and not can_share(weight):
                return f"the kernel can't update {name} where it lies"
            if name in kernel.fixed and tensor_digest(weight) != kernel.fixed[name]:
                return f"the kernel was verified for other values of {name}"
        try:
            with _on(device), torch.inference_mode(False), torch.no_grad():
                moved = not weights or [w.data_ptr() for w in weights] != [w.data_ptr() for w in self._held]
                if self._twin is None or self._twin in self._captured or kernel.problem is None or moved:
                    self._twin = construct_twin(kernel, weights, device)
                give_weights(self._twin, kernel, weights)
                self._held = [weight.detach() for weight in weights]
                self._agrees = self._agrees or self._compare(weights, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"the kernel does not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
        return "" if self._agrees else "this module does not compute what the kernel was verified against"

    def _compare(self, weights: Tensors, device: torch.device) -> bool:
        """Layers can match while forward() differs. This call also lets the kernel compile."""
        inputs = [made_up(layout, device) for layout in self.inputs]
        pairs = list(zip(self.kernel.weights, weights, strict=True))
        saved = [(weight, weight.clone()) for name, weight in pairs if name in self.kernel.updated]
        wanted = self.plain(inputs, [w.clone() if name in self.kernel.updated else w for name, w in pairs])
        try:
            return all(map(self._is_near, self.fused(inputs), wanted))
        finally:
            for weight, before in saved:
                weight.copy_(before)

    def _is_near(self, got: torch.Tensor, wanted: torch.Tensor) -> bool:
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return int((got != wanted).sum()) <= 0.05 * wanted.numel()  # rounding can tip a near tie
        got, wanted = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (got, wanted))
        got, wanted = got.nan_to_num(0, 0, 0), wanted.nan_to_num(0, 0, 0)
        return bool((got - wanted).norm() <= self.kernel.tolerance * wanted.norm() + 1e-6 * wanted.numel() ** 0.5)


def _mark(weight: Any, is_updated: bool) -> tuple[int, int] | None:
    if type(weight) not in PLAIN_TENSORS:
        return None
    return weight.data_ptr(), 0 if is_updated or weight.is_inference() else weight._version


def _has_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
