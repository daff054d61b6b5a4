"""A block is a problem as something to look for in graphs: its function, and the inputs that it may be given."""

import hashlib
import linecache
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from agent.graph.canonical import Canonical
from agent.graph.capture import Recorder, tensors_in
from agent.graph.terms import Size, Term, Value, hint, terms_under

CONSTRUCTION_SEED = 42  # as in the judge


@dataclass(frozen=True)
class Dim:
    """A size, as `scale` times the product of some axes, plus `offset`."""

    offset: int
    scale: int = 0
    axes: tuple[str, ...] = ()

    def at(self, values: Mapping[str, Size]) -> Size:
        return self.scale * math.prod(values[axis] for axis in self.axes) + self.offset


@dataclass(frozen=True)
class Layout:
    """One tensor among a problem's inputs. `shape` and `stride` are those in the problem's text."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dims: tuple[Dim, ...]

    @cached_property
    def is_dense(self) -> bool:
        like = torch.empty_strided(self.shape, self.stride, device="meta")
        return like.permute(memory_order(like.stride())).is_contiguous()

    @cached_property
    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous()


@dataclass(frozen=True)
class Signature:
    """A problem under fixed conditions, as plain data."""

    name: str
    problem: str  # its source; with axes, at small sizes that all differ
    dtype: torch.dtype | None  # what the model and its float inputs are cast to
    training: bool
    inputs: Any  # forward()'s arguments, with a Layout for each tensor
    axes: dict[str, tuple[int, int]]

    @cached_property
    def layouts(self) -> list[Layout]:
        return [leaf for leaf in tree_leaves(self.inputs) if isinstance(leaf, Layout)]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = iter(tensors)
        return tree_map_only(Layout, lambda _: next(given), self.inputs)

    def __str__(self) -> str:
        def text(dim: Dim) -> str:
            product = " * ".join([str(dim.scale), *dim.axes]).removeprefix("1 * ")
            return f"{product} + {dim.offset}".removesuffix(" + 0") if dim.axes else str(dim.offset)

        tensors = [f"{type_name(layout.dtype)}[{', '.join(map(text, layout.dims))}]" for layout in self.layouts]
        return ", ".join([*tensors, *(f"{name} {low}..{high}" for name, (low, high) in self.axes.items())])


@dataclass(frozen=True)
class Pattern:
    """A block's canonical form. Its leaves stand for any term."""

    leaves: dict[Term, int | str]  # an input's number, or a weight's name
    outputs: list[Value | None]  # None for one that is no work of the block's, such as an input handed back
    output_orders: list[list[int]]  # each one's dimensions, outermost in memory first
    output_types: list[torch.dtype]
    updated: list[int]  # the inputs that it changes in place, and then computes its outputs from

    @cached_property
    def used(self) -> set[int | str]:
        terms = terms_under(value.term for value in self.outputs if value)
        return {self.leaves[term] for term in terms if term in self.leaves}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_order(stride: Sequence[Size]) -> list[int]:
    return sorted(range(len(stride)), key=lambda dim: -hint(stride[dim]))


def load_source(source: str) -> ModuleType:
    name = f"fused_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file = f"{name}.py"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads it there
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def apart_from_caller(device: torch.device) -> Iterator[None]:
    """Real tensors and no autocast, even inside a compiler, and no effect on the caller's random numbers."""
    with (
        torch._subclasses.fake_tensor.unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
    ):
        yield


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes."""
    attributes = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return {**dict(model.named_parameters()), **dict(model.named_buffers()), **attributes}


def _materialise(model: nn.Module, signature: Signature) -> None:
    """Lazy layers get their weights at the first call of the problem's own forward()."""
    problem = load_source(signature.problem)
    reference = model if type(model) is problem.Model else problem.Model(*problem.get_init_inputs() or [])
    reference.eval()(*problem.get_inputs())
    if reference is not model:
        model.load_state_dict(reference.state_dict(), strict=False)
    model.train()


class Block:
    def __init__(self, signature: Signature, device: torch.device) -> None:
        self.signature, self.device = signature, device
        self._lock = threading.Lock()

    @cached_property
    def model(self) -> nn.Module:
        return self.construct(lambda: load_source(self.signature.problem).Model)

    @cached_property
    def weights(self) -> dict[str, torch.Tensor]:
        return weights_of(self.model)

    @cached_property
    def free_weights(self) -> set[str]:
        """Those that the judge varies: parameters and running statistics."""
        statistics = {name for name in self.weights if name.endswith(("running_mean", "running_var"))}
        return statistics | {name for name, _ in self.model.named_parameters()}

    def construct(self, find_class: Callable[[], Any]) -> nn.Module:
        """The problem's `Model` or a kernel's `ModelNew`, as the judge builds it, but on the CPU."""
        with apart_from_caller(self.device), torch.device("cpu"):
            factory, make_arguments = find_class(), load_source(self.signature.problem).get_init_inputs
            torch.default_generator.manual_seed(CONSTRUCTION_SEED)
            arguments = make_arguments() or []
            torch.default_generator.manual_seed(CONSTRUCTION_SEED)
            model = factory(*arguments)
            if any(map(nn.parameter.is_lazy, weights_of(model).values())):
                _materialise(model, self.signature)
            model.to(dtype=self.signature.dtype).requires_grad_(False)
        for module in model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                module.p = 0.0
            elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                module.dropout = 0.0
        return model if self.signature.training else model.eval()

    def run(self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        with self._lock, torch.autocast(self.device.type, enabled=False):
            return tensors_in(torch.func.functional_call(self.model, weights, tuple(self.signature.arguments(inputs))))

    @cached_property
    def pattern(self) -> Pattern:
        canonical, layouts, real = Canonical(), self.signature.layouts, self.weights
        recorder = Recorder(FakeTensorMode(allow_non_fake_inputs=True), canonical.add_node)

        def value_of(tensor: torch.Tensor) -> Value:
            return canonical.value_of(recorder.node_of(tensor))

        def empty(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(shape, stride, dtype=dtype, device=self.device)

        with recorder.recording():
            inputs = [empty(layout.shape, layout.stride, layout.dtype) for layout in layouts]
            weights = {name: empty(weight.shape, weight.stride(), weight.dtype) for name, weight in real.items()}
            given = dict[int | str, torch.Tensor]([*enumerate(inputs), *weights.items()])
            leaves = {value_of(tensor).term: name for name, tensor in given.items()}
            outputs = self.run(inputs, weights)
        values = [value if value and value.term.operands else None for value in map(value_of, outputs)]
        computed = terms_under(value.term for value in values if value)
        written = [name for name, tensor in given.items() if canonical.storage(tensor) in canonical.writes]
        returned = set(map(canonical.storage, outputs))
        updated = [
            number
            for number, tensor in enumerate(inputs)
            if number in written and value_of(tensor).term in computed and canonical.storage(tensor) not in returned
        ]
        if updated != written:  # with any other effect it matches nothing
            values = [None] * len(values)
        orders = [memory_order(output.stride()) for output in outputs]
        return Pattern(leaves, values, orders, [output.dtype for output in outputs], updated)
