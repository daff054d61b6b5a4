"""A kernel on one device: its check at first use, and the conditions that are checked at every call."""

import hashlib
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import torch

from agent.export.runtime.instances import Instance, in_order
from agent.export.runtime.kernels import FallbackWarning, Kernel, allows_tf32
from agent.graph.blocks import Block, apart_from_caller, load_source
from agent.graph.capture import tensors_in
from agent.graph.terms import terms_under

Tensors = list[torch.Tensor]
Weights = dict[str, torch.Tensor]

_PRODUCTS = ("matmul", "aten.scaled_dot_product_attention", "aten.einsum", "aten.baddbmm", "aten.addmm")
_STALL_CYCLES = 40_000_000  # about 20 ms

LAUNCHERS: dict[str, "Launcher"] = {}


def launcher_of(kernel: Kernel, device: torch.device, kind: "type[Launcher] | None" = None) -> "Launcher":
    """Its key is in the graph, so torch.compile's caches tell one kernel from another."""
    kind = kind or Launcher
    content = repr((kernel.signature, kernel.source, kernel.tf32, kernel.any_stream, device, kind.__name__))
    key = f"{kernel.name}-{hashlib.sha256(content.encode()).hexdigest()[:16]}"
    return LAUNCHERS.get(key) or LAUNCHERS.setdefault(key, kind(key, kernel, device))


def build_side_by_side(launchers: set["Launcher"]) -> None:
    """A kernel compiles as it is imported or at its first call. Errors show again in the check at first use."""
    # load_inline keeps its state in globals, and so builds later, alone.
    new = [each for each in launchers if "fault" not in vars(each) and "load_inline" not in each.kernel.source]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        wait([pool.submit(load_source, source) for source in {each.kernel.source for each in new}])
        for launcher in new:
            with suppress(Exception):
                pool.submit(launcher.first_call())


class Launcher:
    """Stands for a kernel in graphs, by its key."""

    def __init__(self, key: str, kernel: Kernel, device: torch.device) -> None:
        self.key, self.kernel, self.device = key, kernel, device
        self.block = Block(kernel.signature, device)
        self._any_stream = kernel.any_stream
        self._frozen: dict[Any, Instance] = {}
        self._warned: set[str] = set()

    @cached_property
    def fault(self) -> str:
        """Builds the kernel and compares it with its problem, once. Empty if all is well."""
        try:
            with apart_from_caller(self.device), self._on_device():
                inputs, weights = self._example_inputs(), self._example_weights()
                wanted = self._wanted(inputs, weights)
                if not self._is_near(self._computed(inputs, weights), wanted):
                    return "the kernel is wrong on this machine, in its check at first use"
                if self.device.type == "cuda" and self._any_stream:
                    self._any_stream = self._is_near(self._on_another_stream(inputs, weights), wanted)
        except Exception as error:
            return failure_of(error)
        return ""

    def first_call(self) -> Callable[[], None]:
        """For another thread. Whatever draws random numbers happens now."""
        with apart_from_caller(self.device), self._on_device():
            _, inputs, weights = self._instance, self._example_inputs(), self._example_weights()

        def call() -> None:
            with self._on_device(), torch.no_grad():
                self._computed(inputs, weights)

        return call

    @property
    def any_stream(self) -> bool:
        return not self.fault and self._any_stream

    def precision_objection(self) -> str:
        for operator in self._tf32_operators:
            if (allowed := self.kernel.tf32[operator]) != allows_tf32(operator, self.device):
                return f"the kernel was verified with TF32 {'on' if allowed else 'off'} for {operator}"
        return ""

    def freeze(self, weights: Weights, owners: Tensors) -> None:
        """Derives from these weights now, outside any CUDA graph. It holds for as long as their owners live."""
        if (mark := _mark(weights)) not in self._frozen:
            with apart_from_caller(self.device), self._on_device():
                instance = Instance(self.block, self.kernel.source, self.kernel.renamed)
                instance.freeze(self._example_inputs(), weights)
            self._frozen[mark] = instance
            for owner in owners:
                weakref.finalize(owner, self._frozen.pop, mark, None)

    def __call__(self, inputs: Tensors, weights: Weights, frozen: bool) -> Tensors:
        with self._on_device(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if not (reason := self.fault or self.precision_objection() or self._call_objection(weights)):
                try:
                    instance = (frozen and self._frozen.get(_mark(weights))) or self._instance
                    outputs = instance(inputs, weights)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # as when it can't be built for this size
                    reason = failure_of(error)
            if reason:
                self._warn(reason)
                outputs = self.block.run(inputs, weights)
            return separated(outputs, self.block.pattern.output_orders, [*inputs, *weights.values()])

    @cached_property
    def _instance(self) -> Instance:
        return Instance(self.block, self.kernel.source, self.kernel.renamed)

    @cached_property
    def _tf32_operators(self) -> list[str]:
        terms = terms_under(value.term for value in self.block.pattern.outputs if value)
        ops = {term.op for term in terms if term.dtype == torch.float32}
        used = {"conv": any("conv" in op for op in ops), "matmul": not ops.isdisjoint(_PRODUCTS)}
        return [operator for operator in self.kernel.tf32 if used[operator]]

    @cached_property
    def _fixed_weights(self) -> Weights:
        """The judge never changes these, so the kernel may rely on their values. They stay on the CPU: the first call
        may be a CUDA graph's warm-up, which must leave nothing behind in that graph's memory."""
        return {name: self.block.weights[name] for name in self.block.weights.keys() - self.block.free_weights}

    def _call_objection(self, weights: Weights) -> str:
        on_gpu = self.device.type == "cuda"
        if on_gpu and not self._any_stream and torch.cuda.current_stream() != torch.cuda.default_stream():
            return "the kernel can launch only on the default stream"
        for name in weights.keys() & self._fixed_weights.keys():
            if on_gpu and torch.cuda.is_current_stream_capturing():
                return f"the kernel relies on the values of {name}, which can't be checked in a CUDA graph"
            if not torch.equal(weights[name].cpu(), self._fixed_weights[name].cpu()):
                return f"the kernel was verified for other values of {name}"
        return ""

    def _wanted(self, inputs: Tensors, weights: Weights) -> Tensors:
        return self._with_updates(self.block.run, inputs, weights)

    def _computed(self, inputs: Tensors, weights: Weights) -> Tensors:
        return self._with_updates(self._instance, inputs, weights)

    def _with_updates(self, run: Callable[[Tensors, Weights], Tensors], inputs: Tensors, weights: Weights) -> Tensors:
        updated = self.block.pattern.updated
        inputs = [each.clone() if number in updated else each for number, each in enumerate(inputs)]
        return [*run(inputs, weights), *(inputs[number] for number in updated)]

    def _example_inputs(self) -> Tensors:
        signature = self.kernel.signature
        make = load_source(signature.problem).get_inputs
        try:
            with torch.device(self.device):  # far faster on a GPU, but not every problem allows it
                inputs = make()
        except (RuntimeError, TypeError):
            inputs = make()
        pairs = zip(tensors_in(inputs), signature.layouts, strict=True)
        return [tensor.detach().to(self.device, layout.dtype) for tensor, layout in pairs]

    def _example_weights(self) -> Weights:
        return {name: weight.to(self.device) for name, weight in self.block.weights.items()}

    def _on_another_stream(self, inputs: Tensors, weights: Weights) -> Tensors:
        """The inputs arrive late, so a launch that ignores the current stream finds zeros."""
        late, stream = [torch.zeros_like(tensor) for tensor in inputs], torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(_STALL_CYCLES)
            torch._foreach_copy_(late, inputs)
            outputs = self._computed(late, weights)
        torch.cuda.synchronize()
        return outputs

    def _is_near(self, outputs: Tensors, wanted: Tensors) -> bool:
        def is_near(got: torch.Tensor, expected: torch.Tensor) -> bool:
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return False
            if not (expected.is_floating_point() or expected.is_complex()):
                return int((got != expected).sum()) <= 0.05 * expected.numel()  # rounding can tip a near tie
            wide = torch.promote_types(expected.dtype, torch.float32)
            got, expected = (tensor.to(wide).nan_to_num(0, 0, 0) for tensor in (got, expected))
            return bool((got - expected).norm() <= self.kernel.tolerance * expected.norm() + 1e-6 * got.numel() ** 0.5)

        return len(outputs) == len(wanted) and all(map(is_near, outputs, wanted))

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            warn_of_fallback(self.kernel.name, reason)
            self._warned.add(reason)


def warn_of_fallback(region: str, reason: str) -> None:
    warnings.warn(f"Running the original code of {region}, because {reason}.", FallbackWarning, stacklevel=1)


def separated(outputs: Tensors, orders: Sequence[list[int]], given: Tensors) -> Tensors:
    """An operator's results have the layouts that it declared, and share no memory."""
    taken, results = {tensor.untyped_storage()._cdata for tensor in given}, []
    for output, order in zip(outputs, orders, strict=True):
        output = in_order(output.clone() if output.untyped_storage()._cdata in taken else output, order)
        taken.add(output.untyped_storage()._cdata)
        results.append(output.as_strided(output.shape, dense_strides(output.shape, order)))
    return results


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return strides


def failure_of(error: Exception) -> str:
    return f"the kernel does not build or run here ({type(error).__name__}: {str(error).strip()[-300:]})"


def _mark(weights: Weights) -> tuple[tuple[int, tuple[int, ...]], ...]:
    return tuple((weight.data_ptr(), weight.stride()) for weight in weights.values())
