"""The body of a kernel: loads, arithmetic, reductions and stores, in no particular language.

A statement stands for the fp32 value that it computes, so later statements name it as their operand.
"""

from dataclasses import dataclass

import torch

from agent.fuser.ir.graph import Shape
from agent.fuser.ir.index import Index


@dataclass(eq=False)
class Buffer:
    """A tensor in the generated forward()."""

    name: str
    shape: Shape
    dtype: torch.dtype
    view_of: "Buffer | None" = None
    contiguous: bool = True
    scratch: bool = True  # made by this call of forward(), unlike inputs, weights and derived weights
    writable: bool = True  # a kernel may overwrite it after its last use, if it is scratch

    @property
    def root(self) -> "Buffer":
        return self.view_of.root if self.view_of else self


@dataclass(frozen=True)
class Bound:
    """`index < size`, or `index >= 0` where there is no size."""

    index: Index
    size: int | None = None

    @property
    def variables(self) -> set[str]:
        return self.index.variables


@dataclass(frozen=True)
class Mask:
    """A condition on one variable that the kernel's template defines under this name."""

    name: str
    variable: str

    @property
    def variables(self) -> set[str]:
        return {self.variable}


Condition = Bound | Mask


def within(index: Index, size: int) -> list[Bound]:
    """The bounds that an index needs to stay in range(size), without those that always hold."""
    bounds = [Bound(index)] if index.constant < 0 else []
    return [*bounds, Bound(index, size)] if index.high >= size else bounds


class Statement:
    """One step of a kernel's body."""


Value = Statement | float


@dataclass(eq=False)
class Load(Statement):
    """Gives 0 where a condition fails."""

    buffer: Buffer
    offset: Index
    conditions: list[Condition]


@dataclass(eq=False)
class Store(Statement):
    buffer: Buffer
    offset: Index
    value: Value


@dataclass(eq=False)
class Apply(Statement):
    """An operator from the table `POINTWISE`."""

    op: str
    operands: list[Value]


@dataclass(eq=False)
class Select(Statement):
    conditions: list[Bound]
    value: Value
    otherwise: Value


@dataclass(eq=False)
class Loop(Statement):
    """Runs its body for each element of the kernel's rows, or once for each row."""

    body: list[Statement]
    per_row: bool


@dataclass(eq=False)
class Reduce(Statement):
    """Reduces the value that its body computes: along a row, or over the channels of an implicit GEMM's tile."""

    op: str
    body: list[Statement]
    value: Value


@dataclass(eq=False)
class Scan(Statement):
    """The running sum along a row."""

    value: Value


@dataclass(eq=False)
class Mainloop(Statement):
    """An implicit GEMM's accumulator, after the loop over K."""

    weights: Buffer


@dataclass(eq=False)
class Pool(Statement):
    """Combines the values that its body computes over a window of an implicit GEMM's outputs."""

    combine: str
    body: list[Statement]
    value: Value
    channels: int


@dataclass(eq=False)
class StorePartials(Statement):
    """Reduces a value over one chunk of an implicit GEMM's pixels. `var` stores a count, a mean and Welford's M2."""

    op: str
    value: Value
    buffers: list[Buffer]
    offset: Index
