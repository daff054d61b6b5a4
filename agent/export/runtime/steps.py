"""A kernel with a backward pass on one device: its two passes, and its check at first use."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from agent.export.runtime.custom_op import operand_names
from agent.export.runtime.kernels import Kernel
from agent.export.runtime.launchers import Launcher, Tensors, Weights, failure_of, separated
from agent.export.runtime.step_matching import StepBlock, WatchingGradients
from agent.export.runtime.tapes import Tape
from agent.graph.blocks import memory_order


class StepLauncher(Launcher):
    """A forward pass changes no operand. Its results are the block's outputs, and then the new running statistics."""

    block: StepBlock

    def __init__(self, key: str, kernel: Kernel, device: torch.device) -> None:
        super().__init__(key, kernel, device)
        self.block = StepBlock(kernel.signature, device)
        self._watching = WatchingGradients()

    @cached_property
    def names(self) -> list[Any]:
        return operand_names(self.block)

    @cached_property
    def statistics(self) -> list[Any]:
        return [name for name in self.names if name in self.block.statistics]

    @cached_property
    def result_orders(self) -> list[list[int]]:
        return self.block.pattern.output_orders + [[0]] * len(self.statistics)

    @cached_property
    def operand_orders(self) -> list[list[int]]:
        layouts, weights = self.kernel.signature.layouts, self.block.weights
        return [memory_order(layouts[n].stride if isinstance(n, int) else weights[n].stride()) for n in self.names]

    @cached_property
    def differentiable(self) -> list[bool]:
        """The operands whose gradients the judge has checked."""
        layouts, parameters = self.kernel.signature.layouts, dict(self.block.model.named_parameters())
        return [layouts[n].dtype.is_floating_point if isinstance(n, int) else n in parameters for n in self.names]

    @cached_property
    def fault(self) -> str:
        fault = super().fault
        return "its problem stops a gradient, which matching can't compare" if self._watching.redirected else fault

    @property
    def may_fall_back(self) -> bool:
        """Whether some calls will run the problem's own code."""
        return not self.any_stream or not self._fixed_weights.keys().isdisjoint(self.names)

    def conformed(self, number: int, operand: torch.Tensor) -> torch.Tensor:
        return self._instance.conformed(self.names[number], operand.detach())

    def forward(self, operands: Tensors, needs: Sequence[bool], may_fall_back: bool) -> tuple[Tape, Tensors, Tensors]:
        """On `conformed` operands. Returns the tape, the results and what was saved."""
        if not may_fall_back:
            return self._record(operands, needs, self._instance.tracked)
        weights = {name: each for name, each in zip(self.names, operands, strict=True) if isinstance(name, str)}
        if not (reason := self.precision_objection() or self._call_objection(weights)):
            try:
                return self._record(operands, needs, self._instance.tracked)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # as when it can't be built for this size
                reason = failure_of(error)
        self._warn(reason)
        return self._record(operands, needs, self._original)

    def backward(
        self, tape: Tape, saved: Tensors, upstream: Tensors, shapes: Mapping[int, Sequence[int]], given: Tensors
    ) -> Tensors:
        """`shapes` are those of the operands that need gradients, by their numbers. None shares the `given` memory."""
        gradients = [
            torch.zeros(shape, dtype=self.type_of(number), device=self.device)
            if found is None
            else found.reshape(shape)
            for (number, shape), found in zip(shapes.items(), tape.gradients(saved, upstream), strict=True)
        ]
        return separated(gradients, [self.operand_orders[number] for number in shapes], [*given, *upstream])

    def type_of(self, number: int) -> torch.dtype:
        name = self.names[number]
        return (self.kernel.signature.layouts[name] if isinstance(name, int) else self.block.weights[name]).dtype

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._on_device(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def made_up(self, shapes: Sequence[Sequence[int]]) -> Tensors:
        """Operands of these shapes, from the problem's own inputs, which may be indices or masks, repeated."""
        operands = self._operands(self._example_inputs(), self._example_weights())
        for number, shape in enumerate(shapes):
            for dim, size in enumerate(shape if isinstance(self.names[number], int) else ()):
                places = torch.arange(size, device=self.device) % operands[number].shape[dim]
                operands[number] = operands[number].index_select(dim, places)
        return [self.conformed(number, operand) for number, operand in enumerate(operands)]

    def _record(self, operands: Tensors, needs: Sequence[bool], model: Any) -> tuple[Tape, Tensors, Tensors]:
        tape = Tape(needs)
        return tape, *tape.record(partial(self._results, model), operands)

    def _results(self, model: Any, operands: Tensors) -> Tensors:
        given = dict(zip(self.names, operands, strict=True))
        given |= {name: given[name].clone() for name in self.statistics}
        inputs = [
            given[number] if number in given else torch.zeros(layout.shape, dtype=layout.dtype, device=self.device)
            for number, layout in enumerate(self.kernel.signature.layouts)
        ]
        outputs = model(inputs, {name: weight for name, weight in given.items() if isinstance(name, str)})
        return [*outputs, *(given[name].reshape(-1) for name in self.statistics)]

    def _original(self, inputs: Tensors, weights: Weights) -> Tensors:
        shaped = {name: weight.reshape(self.block.weights[name].shape) for name, weight in weights.items()}
        return self.block.compute(inputs, shaped)

    def _operands(self, inputs: Tensors, weights: Weights) -> Tensors:
        given = dict[Any, torch.Tensor]([*enumerate(inputs), *weights.items()])
        return [self.conformed(number, given[name]) for number, name in enumerate(self.names)]

    def _wanted(self, inputs: Tensors, weights: Weights) -> Tensors:
        def watched(*arguments: Any) -> Tensors:
            with self._watching:
                return self._original(*arguments)

        return self._whole_step(inputs, weights, watched)

    def _computed(self, inputs: Tensors, weights: Weights) -> Tensors:
        return self._whole_step(inputs, weights, self._instance.tracked)

    def _whole_step(self, inputs: Tensors, weights: Weights, model: Any) -> Tensors:
        operands, generator = self._operands(inputs, weights), torch.Generator(self.device).manual_seed(0)
        tape, results, saved = self._record(operands, self.differentiable, model)
        upstream = [torch.randn(each.shape, generator=generator, device=self.device).to(each.dtype) for each in results]
        shapes = [(inputs[name] if isinstance(name, int) else weights[name]).shape for name in self.names]
        wanted = dict(itertools.compress(enumerate(shapes), self.differentiable))
        return [*results, *self.backward(tape, saved, upstream, wanted, operands)]

    def _is_near(self, outputs: Tensors, wanted: Tensors) -> bool:
        """Gradients get more room. A rounding can tip a ReLU, and some, as of a bias before a norm, are only noise."""
        count, room = len(self.result_orders), self.kernel.tolerance**0.5

        def size(tensor: torch.Tensor) -> float:
            return float(tensor.double().nan_to_num(0, 0, 0).square().mean().sqrt())

        floor = room * max(map(size, wanted[count:]))
        return super()._is_near(outputs[:count], wanted[:count]) and all(
            size(got.nan_to_num(0, 0, 0) - expected) <= room * max(size(expected), floor)
            for got, expected in zip(outputs[count:], wanted[count:], strict=True)
        )
