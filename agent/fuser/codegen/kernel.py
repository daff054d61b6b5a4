"""What all kernels share: the code for a node's value at a position, with everything upstream of it inlined."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from agent.fuser.ir.graph import VIEWS, Node, Shape, Window, pointwise, reduce
from agent.fuser.ir.index import Index, Position, broadcast, flat, unflat
from agent.fuser.ir.operators import POINTWISE

Config = dict[str, int]
Condition = tuple[str, frozenset[str]]  # code, and the variables in it


@dataclass(eq=False)
class Buffer:
    """A tensor in the generated forward()."""

    name: str
    shape: Shape
    dtype: torch.dtype
    view_of: "Buffer | None" = None
    contiguous: bool = True
    scratch: bool = True  # nothing outside forward() sees it, so it may be overwritten after its last use

    @property
    def root(self) -> "Buffer":
        return self.view_of.root if self.view_of else self


class Memory(Protocol):
    """The planner, as a kernel sees it."""

    def is_ready(self, node: Node) -> bool: ...

    def resolve(self, node: Node) -> Node: ...

    def contiguous(self, node: Node) -> Buffer: ...

    def allocate(self, stem: str, shape: Shape, dtype: torch.dtype) -> Buffer: ...


@dataclass
class Scope:
    values: dict[Any, str] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()  # loads happen only where these hold


class Kernel:
    language = "triton"
    kind = "fused"

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.name = ""
        self.lines: list[str] = []
        self.reads: dict[Buffer, set[Index]] = {}
        self.writes: dict[Buffer, Index] = {}
        self.results: dict[Node, Buffer] = {}
        self.reduced: dict[Node, str] = {}  # at hand when the kernel ends, so a store is all that they cost
        self.operators: dict[str, None] = {}
        self.configs: list[Config] = [{}]  # the first is used without tuning
        self.launches: list[Config] = [{}]  # the constants that differ between its launches
        self.grid = ""
        self._scopes = [Scope()]
        self._indent = 0
        self._numbers = itertools.count()

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, *self.writes]

    @property
    def needs_64_bits(self) -> bool:
        return any(math.prod(buffer.shape) >= 2**31 - 2**20 for buffer in self.buffers)

    def source(self) -> str:
        raise NotImplementedError

    def store_per_row(self, node: Node) -> Buffer:
        """Add one of `reduced`, or a value that follows from those and from weights, to a finished kernel."""
        raise NotImplementedError

    def may_overwrite(self, read: Buffer, written: Buffer) -> bool:
        """Whether each value is read only by the thread that then writes the same place."""
        return False

    def value(self, node: Node, position: Position) -> str:
        node = self.memory.resolve(node)
        if node.op == "scalar":
            return self.number(node.detail)
        key = (node, position, self._scopes[-1].conditions)
        for scope in self._scopes:
            if key in scope.values:
                return scope.values[key]
        code = self._scopes[-1].values[key] = self._compute(node, position)
        return code

    def let(self, code: str) -> str:
        if re.fullmatch(r"[\w.]+", code):
            return code
        name = self.fresh("v")
        self.emit(f"{name} = {code}" if self.language == "triton" else f"const float {name} = {code};")
        return name

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def emit(self, *lines: str) -> None:
        self.lines += ["    " * self._indent + line for line in lines]

    def apply(self, op: str, *operands: str) -> str:
        return getattr(POINTWISE[op], self.language).format(*operands)

    def number(self, value: float) -> str:
        value = float(torch.tensor(value, dtype=torch.float32))
        if not math.isfinite(value):
            return (
                f'float("{value}")'
                if self.language == "triton"
                else f"({str(value).replace('inf', 'INFINITY').upper()})"
            )
        text = next(text for digits in range(6, 10) if torch.tensor(float(text := f"{value:.{digits}g}")) == value)
        return repr(float(text)) + "f" * (self.language == "cpp")

    @contextmanager
    def block(self, header: str, *first_lines: str) -> Iterator[None]:
        """A loop. Values made inside it are forgotten after it."""
        self.emit(header + (":" if self.language == "triton" else " {"))
        self._scopes.append(Scope(conditions=self._scopes[-1].conditions))
        self._indent += 1
        self.emit(*first_lines)
        yield
        self._indent -= 1
        self._scopes.pop()
        if self.language == "cpp":
            self.emit("}")

    def own_value(self, node: Node, position: Position) -> str | None:
        """The code for a reduction, pool or convolution that this kind of kernel computes itself."""
        return None

    def owns(self, node: Node) -> bool:
        """Whether `own_value` covers the node."""
        return False

    def bounds(self, offset: Index) -> list[str]:
        """The conditions under which the variables in an offset are in range."""
        return []

    def load(self, buffer: Buffer, offset: Index) -> str:
        self.reads.setdefault(buffer, set()).add(offset)
        conditions = self.bounds(offset) + [
            code for code, used in self._scopes[-1].conditions if used & offset.variables
        ]
        if not offset.variables:  # out of range only where the value is not used
            offset = Index() + min(max(offset.constant, 0), math.prod(buffer.shape) - 1)
        if self.language == "cpp":
            element = f"{buffer.name}[{offset.code('/')}]"
            return self.let(f"{' && '.join(conditions)} ? {element} : 0" if conditions else element)
        guard = f", {conjunction(conditions)}, 0" if conditions else ""
        return self.let(
            f"tl.load({buffer.name} + ({offset.code()}){guard})" + ".to(tl.float32)" * (buffer.dtype != torch.float32)
        )

    def _compute(self, node: Node, position: Position) -> str:
        if node.op in VIEWS:
            return self.value(node.args[0], _through_view(node, position))
        ready = self.memory.is_ready(node)
        if (node in self.reduced or not ready) and (code := self.own_value(node, position)) is not None:
            return code
        if not ready:
            if node.is_pointwise and not self._joins_other_reductions(node):
                return self._pointwise(node, position)
            if node.op == "cat":
                return self._cat(node, position)
            if is_stencil(node):
                return self._stencil(node, position)
        return self.load(self.memory.contiguous(node), flat(position, node.shape))

    def _pointwise(self, node: Node, position: Position) -> str:
        operands = []
        for arg in map(self.memory.resolve, node.args):
            # An operand that is broadcast is worked out once beforehand, unless it comes from this kernel's own work.
            if arg.op != "scalar" and arg.numel < node.numel and not self._comes_from_own(arg):
                self.memory.contiguous(arg.base)
            operands.append(self.value(arg, broadcast(position, arg.shape)))
        self.operators[node.op] = None
        return self.let(self.apply(node.op, *operands))

    def _comes_from_own(self, node: Node) -> bool:
        return any(self.owns(found) for found in inlined(node, self.memory))

    def _joins_other_reductions(self, node: Node) -> bool:
        """A kernel of its own would do them together, where this one would ask for each alone."""
        others = [
            (n.args[0].shape, n.detail) for n in inlined(node, self.memory) if n.is_reduction and n.numel == node.numel
        ]
        return len(others) > 1 == len(set(others)) and not self._comes_from_own(node)

    def _cat(self, node: Node, position: Position) -> str:
        dim, start, result = node.detail, 0, ""
        for part in node.args:
            index = position[dim] + -start
            conditions = self._within(index, part.shape[dim])
            value = self._guarded(part, (*position[:dim], index, *position[dim + 1 :]), conditions)
            result = self._choose(conditions, value, result) if result else value
            start += part.shape[dim]
        return result

    def _stencil(self, node: Node, position: Position) -> str:
        """A pool or a depthwise convolution, unrolled over its window."""
        x, window, result = node.args[0], node.detail, ""
        rank = len(window.kernel)
        if math.prod(window.kernel) > 2 * math.prod(window.stride) and any(map(is_stencil, inlined(x, self.memory))):
            self.memory.contiguous(x.base)  # overlapping windows would multiply its work
        for tap in itertools.product(*map(range, window.kernel)):
            indices = _window_position(position[-rank:], tap, window)
            conditions = [
                c for index, size in zip(indices, x.shape[-rank:], strict=True) for c in self._within(index, size)
            ]
            value = self._guarded(x, (*position[:-rank], *indices), conditions)
            value = self._choose(conditions, value, self.number(-math.inf if node.op == "max_pool" else 0))
            if node.op == "conv":
                weight = self.value(node.args[1], (position[1], Index(), *(Index() + step for step in tap)))
                value = self.apply("mul", value, weight)
            result = self.let(
                self.apply("maximum" if node.op == "max_pool" else "add", result, value) if result else value
            )
        self.operators[node.op] = None
        return self.let(f"{result} * {self.number(1 / math.prod(window.kernel))}") if node.op == "avg_pool" else result

    def _within(self, index: Index, size: int) -> list[Condition]:
        code = index.code("//" if self.language == "triton" else "/")
        tests = [f"{code} >= 0"] * (index.constant < 0) + [f"{code} < {size}"] * (index.high >= size)
        return [(test, frozenset(index.variables)) for test in tests]

    def _guarded(self, node: Node, position: Position, conditions: list[Condition]) -> str:
        scope = self._scopes[-1]
        before, scope.conditions = scope.conditions, (*scope.conditions, *conditions)
        value = self.value(node, position)
        scope.conditions = before
        return value

    def _choose(self, conditions: list[Condition], value: str, otherwise: str) -> str:
        if not conditions or any(not used for _, used in conditions):  # a condition without variables is one that fails
            return otherwise if conditions else value
        tests = [test for test, _ in conditions]
        if self.language == "cpp":
            return self.let(f"{' && '.join(tests)} ? {value} : {otherwise}")
        return self.let(f"tl.where({conjunction(tests)}, {value}, {otherwise})")


def conjunction(conditions: list[str]) -> str:
    unique = list(dict.fromkeys(conditions))
    return unique[0] if len(unique) == 1 else " & ".join(c if c.isidentifier() else f"({c})" for c in unique)


def stem_of(node: Node) -> str:
    """A word for the name of the buffer that holds a node."""
    if node.op in ("input", "weight"):
        return (
            "_".join(re.findall(r"[A-Za-z]\w*", node.detail.removeprefix("self").removesuffix("_in"))[-2:]) or "weight"
        )
    if node.constant:
        return "derived"
    return node.op if node.is_reduction else {"conv": "convolved", "linear": "projected"}.get(node.op, "result")


def is_stencil(node: Node) -> bool:
    if node.op != "conv":
        return node.op in ("max_pool", "avg_pool")
    window = node.detail
    depthwise = window.groups == node.shape[1] == node.args[0].shape[1] > 1
    return depthwise and not window.transposed and math.prod(window.kernel) <= 49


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
    """What a reduction adds up, or takes the extreme of."""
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
