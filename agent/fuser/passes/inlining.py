"""Builds a kernel's body: a node's value at a position, with everything upstream of it inlined.

Inlining stops at a node that is in memory already, or that this kind of kernel cannot compute. That node is loaded,
and asking the planner for its buffer schedules whatever computes it ahead of this kernel.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from agent.fuser.ir.graph import VIEWS, Node, Shape, Window, pointwise, reduce
from agent.fuser.ir.index import Index, Position, broadcast, flat, unflat
from agent.fuser.ir.loops import Apply, Bound, Buffer, Condition, Load, Select, Statement, Store, Value, within
from agent.fuser.ir.schedule import Kernel

S = TypeVar("S", bound=Statement)


class Memory(Protocol):
    """The planner, as the builder of one kernel sees it."""

    def is_ready(self, node: Node) -> bool:
        """Whether the node is in memory, or costs no more than a store to put there."""

    def resolve(self, node: Node) -> Node:
        """What stands for the node, if it is a reduction that has been split."""

    def contiguous(self, node: Node) -> Buffer:
        """A contiguous buffer that holds the node. This schedules the steps that fill it."""

    def allocate(self, stem: str, shape: Shape, dtype: torch.dtype) -> Buffer: ...


class KernelBuilder:
    """Inlines pointwise operators, views, cats and stencils. Subclasses add the reductions of their kind of kernel."""

    def __init__(self, memory: Memory, kernel: Kernel) -> None:
        self.memory, self.kernel = memory, kernel
        self.results: dict[Node, Buffer] = {}
        self.reduced: dict[Node, Value] = {}  # at hand when the kernel ends, so a store is all that they cost
        self.computed: set[Node] = set()
        self.offsets: dict[Buffer, set[Index]] = {}  # where each buffer is read
        self._body = kernel.body
        self._known: dict[Any, Value] = {}
        self._conditions: tuple[Condition, ...] = ()  # loads happen only where these hold

    def value(self, node: Node, position: Position) -> Value:
        node = self.memory.resolve(node)
        if node.op == "scalar":
            return node.detail
        key = (node, position, self._conditions)
        if key not in self._known:
            self._known[key] = self._compute(node, position)
        return self._known[key]

    def guarded(self, node: Node, position: Position, conditions: Sequence[Condition]) -> Value:
        """A value that is used only where the conditions hold."""
        before, self._conditions = self._conditions, (*self._conditions, *conditions)
        value = self.value(node, position)
        self._conditions = before
        return value

    def add(self, statement: S) -> S:
        self._body.append(statement)
        return statement

    def apply(self, op: str, *operands: Value) -> Value:
        return self.add(Apply(op, list(operands)))

    def load(self, buffer: Buffer, offset: Index) -> Value:
        if buffer not in self.offsets:
            self.kernel.reads.append(buffer)
        self.offsets.setdefault(buffer, set()).add(offset)
        conditions = [condition for condition in self._conditions if condition.variables & offset.variables]
        if not offset.variables:  # out of range only where the value is not used
            offset = Index() + min(max(offset.constant, 0), math.prod(buffer.shape) - 1)
        return self.add(Load(buffer, offset, conditions))

    def store(self, node: Node, offset: Index, value: Value) -> None:
        if node not in self.results:
            self.results[node] = self.memory.allocate(stem_of(node), node.shape, node.dtype)
            self.kernel.writes.append(self.results[node])
        self.add(Store(self.results[node], offset, value))

    def note(self, op: str) -> None:
        if op not in self.kernel.operators:
            self.kernel.operators.append(op)

    @contextmanager
    def nested(self, loops: bool) -> Iterator[list[Statement]]:
        """Collects the body of a statement. Values that are made inside a loop are unknown after it."""
        outer, known = self._body, self._known
        self._body, self._known = [], dict(known) if loops else known
        yield self._body
        self._body, self._known = outer, known

    def owns(self, node: Node) -> bool:
        """Whether the node is a reduction, pool or convolution that this kernel computes itself."""
        return False

    def own_value(self, node: Node, position: Position) -> Value | None:
        """The value of such a node, if this thread has it at that position."""
        return None

    def _compute(self, node: Node, position: Position) -> Value:
        if node.op in VIEWS:
            return self.value(node.args[0], _through_view(node, position))
        ready = self.memory.is_ready(node)
        if (node in self.reduced or not ready) and (value := self.own_value(node, position)) is not None:
            return value
        if not ready:
            if node.is_pointwise and not self._joins_other_reductions(node):
                return self._pointwise(node, position)
            if node.op == "cat":
                return self._cat(node, position)
            if node.is_stencil:
                return self._stencil(node, position)
        return self.load(self.memory.contiguous(node), flat(position, node.shape))

    def _pointwise(self, node: Node, position: Position) -> Value:
        operands = []
        for arg in map(self.memory.resolve, node.args):
            # An operand that is broadcast is worked out once beforehand, unless it comes from this kernel's own work.
            if arg.op != "scalar" and arg.numel < node.numel and not self._comes_from_own(arg):
                self.memory.contiguous(arg.base)
            operands.append(self.value(arg, broadcast(position, arg.shape)))
        self.note(node.op)
        self.computed.add(node)
        return self.apply(node.op, *operands)

    def _comes_from_own(self, node: Node) -> bool:
        return any(self.owns(found) for found in inlined(node, self.memory))

    def _joins_other_reductions(self, node: Node) -> bool:
        """A kernel of its own would do them together, where this one would ask for each alone."""
        others = [
            (n.args[0].shape, n.detail) for n in inlined(node, self.memory) if n.is_reduction and n.numel == node.numel
        ]
        return len(others) > 1 and len(set(others)) == 1 and not self._comes_from_own(node)

    def _cat(self, node: Node, position: Position) -> Value:
        dim, start = node.detail, 0
        result: Value = 0.0
        for part in node.args:
            index = position[dim] + -start
            bounds = within(index, part.shape[dim])
            value = self.guarded(part, (*position[:dim], index, *position[dim + 1 :]), bounds)
            result = self._select(bounds, value, result) if start else value
            start += part.shape[dim]
        return result

    def _stencil(self, node: Node, position: Position) -> Value:
        x, window = node.args[0], node.detail
        rank, size = len(window.kernel), math.prod(window.kernel)
        combine, outside = ("maximum", -math.inf) if node.op == "max_pool" else ("add", 0.0)
        if size > 2 * math.prod(window.stride) and any(found.is_stencil for found in inlined(x, self.memory)):
            self.memory.contiguous(x.base)  # overlapping windows would multiply its work
        result: Value = outside
        for tap in itertools.product(*map(range, window.kernel)):
            indices = _window_position(position[-rank:], tap, window)
            bounds = [bound for pair in zip(indices, x.shape[-rank:], strict=True) for bound in within(*pair)]
            value = self._select(bounds, self.guarded(x, (*position[:-rank], *indices), bounds), outside)
            if node.op == "conv":
                weight = self.value(node.args[1], (position[1], Index(), *(Index() + step for step in tap)))
                value = self.apply("mul", value, weight)
            result = self.apply(combine, result, value) if any(tap) else value
        self.note(node.op)
        return self.apply("mul", result, 1 / size) if node.op == "avg_pool" else result

    def _select(self, bounds: list[Bound], value: Value, otherwise: Value) -> Value:
        if not bounds:
            return value
        if not all(bound.variables for bound in bounds):  # `within` keeps a bound on a constant only if it fails
            return otherwise
        return self.add(Select(bounds, value, otherwise))


def stem_of(node: Node) -> str:
    """A word for the name of the buffer that holds a node."""
    if node.op in ("input", "weight"):
        return (
            "_".join(re.findall(r"[A-Za-z]\w*", node.detail.removeprefix("self").removesuffix("_in"))[-2:]) or "weight"
        )
    if node.constant:
        return "derived"
    return node.op if node.is_reduction else {"conv": "convolved", "linear": "projected"}.get(node.op, "result")


def inlined(node: Node, memory: Memory) -> list[Node]:
    """The nodes still to be computed that are reached through pointwise operators and views, nearest first."""
    found: dict[Node, None] = {}
    queue = [node]
    for current in queue:
        current = memory.resolve(current)
        if current not in found and (current.op in VIEWS or not memory.is_ready(current)):
            found[current] = None
            if current.is_pointwise or current.op in VIEWS:
                queue += current.args
    return list(found)


def summand(node: Node) -> Node:
    """What a reduction adds up, or takes the extreme of. A variance takes two passes, so that it does not cancel."""
    (x,) = node.args
    return pointwise("square", x - reduce("mean", x, node.detail)) if node.op == "var" else x


def _through_view(node: Node, position: Position) -> Position:
    (x,) = node.args
    if node.op == "reshape":
        return unflat(flat(position, node.shape), x.shape)
    if node.op == "permute":
        return tuple(position[node.detail.index(dim)] for dim in range(len(position)))
    dim, start, step = node.detail
    return (*position[:dim], position[dim] * step + start, *position[dim + 1 :])


def _window_position(position: Position, tap: tuple[int, ...], window: Window) -> Position:
    geometry = zip(position, tap, window.stride, window.padding, window.dilation, strict=True)
    return tuple(index * stride + (step * dilation - padding) for index, step, stride, padding, dilation in geometry)
