"""The fuser's graph. Equal nodes are the same object, so common subexpressions are shared without a pass."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from agent.fuser.ir.operators import POINTWISE, REDUCTIONS

Shape = tuple[int, ...]
VIEWS = ("reshape", "permute", "slice")
EFFECTS = ("random", "update", "check")
CALLS = ("call", "alias", *EFFECTS)


class Declined(Exception):
    """The fuser cannot help with this problem, and says why."""


@dataclass(frozen=True)
class Window:
    """The geometry of a pool or a convolution, with one entry per spatial dimension."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool = False
    output_padding: Shape = ()
    groups: int = 1


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor, and the operator that computes it. `detail` depends on `op`:

    input, weight: its Python expression      scalar: its value           call: Python code, `{0}` for argument 0
    a reduction, cumsum: the dimensions       cat: the dimension          conv, max_pool, avg_pool: a Window
    permute: the order                        slice: (dim, start, step)   linear, reshape, joined, pointwise: nothing
    alias: a call whose result may share memory with argument 0           random, update, check: a call that always runs
    """

    op: str
    args: tuple["Node", ...]
    shape: Shape
    dtype: torch.dtype
    detail: Any = None
    constant: bool = False  # depends on weights alone

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        return self.op in POINTWISE

    @property
    def is_reduction(self) -> bool:
        return self.op in REDUCTIONS

    @property
    def is_stencil(self) -> bool:
        """A pool or a small depthwise convolution, which a kernel unrolls over its window."""
        if self.op != "conv":
            return self.op in ("max_pool", "avg_pool")
        depthwise = self.detail.groups == self.shape[1] == self.args[0].shape[1] > 1
        return depthwise and not self.detail.transposed and math.prod(self.detail.kernel) <= 49

    @property
    def is_biased_gemm(self) -> bool:
        """A GEMM plus a bias, which the library adds for nothing."""
        if self.op != "add" or self.args[0].op != "linear":
            return False
        gemm, bias = self.args
        return bias.shape == self.shape[-1:] and bias.dtype == gemm.args[0].dtype == self.dtype

    @property
    def library_operands(self) -> list["Node"]:
        """The tensors that PyTorch needs to compute this node in one call."""
        if self.is_biased_gemm:
            return [*self.args[0].args, self.args[1]]
        if self.is_pointwise:  # numbers are written into the call, but the first operand must be a tensor
            return list(dict.fromkeys([self.args[0], *(arg for arg in self.args if arg.op != "scalar")]))
        return list(self.args)

    @property
    def base(self) -> "Node":
        """The node whose memory this one shows."""
        return self.args[0].base if self.op in VIEWS else self

    def with_args(self, *args: "Node") -> "Node":
        return self if args == self.args else make(self.op, args, self.shape, self.dtype, self.detail)

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"

    def __add__(self, other: "Node | float") -> "Node":
        return pointwise("add", self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return pointwise("sub", self, other) if isinstance(other, Node) else self + -other

    def __mul__(self, other: "Node | float") -> "Node":
        return pointwise("mul", self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return pointwise("div", self, other) if isinstance(other, Node) or not other else self * (1 / other)


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def make(op: str, args: Iterable[Node], shape: Iterable[int], dtype: torch.dtype, detail: Any = None) -> Node:
    args, shape = tuple(args), tuple(shape)
    constant = op != "input" and op not in EFFECTS and all(arg.constant for arg in args)
    key = (op, *map(id, args), shape, dtype, repr(detail))
    return _interned.setdefault(key, Node(op, args, shape, dtype, detail, constant))


def call(code: str, node: Node) -> Node:
    """A line of PyTorch that keeps a node's shape and type."""
    return make("call", [node], node.shape, node.dtype, code)


def scalar(value: float) -> Node:
    return make("scalar", (), (), torch.float32, float(value))


def pointwise(op: str, *operands: Node | float, dtype: torch.dtype | None = None) -> Node:
    args = [operand if isinstance(operand, Node) else scalar(operand) for operand in operands]
    floats = [arg.dtype for arg in args if arg.op != "scalar" and arg.dtype.is_floating_point]
    shape = torch.broadcast_shapes(*(arg.shape for arg in args))
    return make(op, args, shape, dtype or max(floats, key=lambda kind: kind.itemsize, default=torch.float32))


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype or node.op == "scalar":
        return node
    return pointwise("copy", node, dtype=dtype)


def rounded(node: Node, dtype: torch.dtype) -> Node:
    """A cast only sets the type in which a value is stored. This rounds it to that type even inside a kernel."""
    op = {torch.float16: "to_fp16", torch.bfloat16: "to_bf16"}.get(dtype)
    stored = node.dtype == dtype and node.base.op in ("input", "weight", op)
    return pointwise(op, node, dtype=dtype) if op and not stored else node


def reduce(op: str, node: Node, dims: Iterable[int]) -> Node:
    """Reduced dimensions stay, with size 1. Statistics are kept in fp32 whatever they are taken of."""
    dims = tuple(sorted({dim % len(node.shape) for dim in dims if node.shape[dim] > 1}))
    if not dims:
        return node * 0 if op == "var" else node
    return make(op, [node], (1 if dim in dims else size for dim, size in enumerate(node.shape)), torch.float32, dims)


def reshape(node: Node, shape: Sequence[int]) -> Node:
    node = node.args[0] if node.op == "reshape" else node
    known = -math.prod(shape)
    shape = tuple(node.numel // known if size == -1 else size for size in shape)
    return node if shape == node.shape or node.op == "scalar" else make("reshape", [node], shape, node.dtype)


def permute(node: Node, order: Sequence[int]) -> Node:
    return make("permute", [node], (node.shape[dim] for dim in order), node.dtype, tuple(order))


def joined(parts: Sequence[Node], dtype: torch.dtype) -> Node:
    """Parts of one shape, side by side in each row. Unlike a cat, it goes to memory, and shared work is done once."""
    *rows, width = parts[0].shape
    return make("joined", parts, (*rows, width * len(parts)), dtype)


def per_channel(node: Node, rank: int) -> Node:
    """A vector, lined up with dimension 1 of a tensor of that rank."""
    return reshape(node, (1, node.numel) + (1,) * (rank - 2))


def pooled_moments(mean: Node, variance: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    """The mean and variance of equal parts taken together. Unlike a sum of squares, this does not cancel."""
    overall = reduce("mean", mean, dims)
    if overall is mean:
        return mean, variance
    return overall, reduce("mean", variance + pointwise("square", mean - overall), dims)


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Every node that the roots need, each after its arguments."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered[node] = None
        elif node not in ordered:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(ordered)


@dataclass(frozen=True)
class Graph:
    """What forward() computes. Equal nodes are one object, so two graphs are equal if they compute the same way."""

    inputs: list[str]  # a name for each leaf of forward()'s arguments
    outputs: list[Node]
    returns: str  # Python code, with `{0}` for output 0
    output_memory: list[int | None]  # equal for outputs that share memory, and None for a view of an input or weight
    effects: list[Node]  # calls that draw random numbers, check an input or update a tensor, in order
    layout_matters: bool  # the result depends on the inputs' strides, or on their being apart in memory
    weights: dict[str, torch.Tensor] = field(compare=False)  # the model's tensors that it uses, by their code

    @property
    def nodes(self) -> list[Node]:
        return in_order([*self.effects, *self.outputs])

    def users(self) -> dict[Node, list[Node]]:
        """A graph output counts as its own user."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes} | {node: [node] for node in self.outputs}
        for node in list(users):
            for arg in dict.fromkeys(node.args):
                users[arg].append(node)
        return users

    def rebuilt(self, change: Callable[[Node], Node]) -> "Graph":
        """Pass each node through `change`, after its arguments."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(node.with_args(*(new[arg] for arg in node.args)))
        return replace(self, outputs=[new[node] for node in self.outputs], effects=[new[node] for node in self.effects])
