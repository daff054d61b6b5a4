"""The planner's result: the kernels and library calls of forward() in order, and the buffers between them."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from agent.fuser.ir.geometry import Axis, Domain, ImplicitGemm
from agent.fuser.ir.graph import Node
from agent.fuser.ir.index import Index, Position, unflat
from agent.fuser.ir.loops import Bound, Buffer, Statement, Value

Config = dict[str, int]  # tile sizes and Triton's launch options


@dataclass(eq=False, kw_only=True)
class Step:
    """One statement of forward()."""

    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    frees: list[Buffer] = field(default_factory=list)  # no later step needs these


@dataclass(eq=False)
class LibraryCall(Step):
    """PyTorch computes the node, from `reads` in the order of `library_operands`."""

    node: Node


@dataclass(eq=False, kw_only=True)
class Kernel(Step):
    """A generated kernel. Its arguments are the buffers that it reads, then those that it writes."""

    kind: ClassVar[str]
    name: str = ""
    body: list[Statement] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)  # those of the graph that it computes, each once
    configs: list[Config] = field(default_factory=lambda: [{}])  # to tune over; the first is the default
    launches: list[Config] = field(default_factory=lambda: [{}])  # the constants that differ between its launches
    # A result, and the buffers from which each thread reads only the place that it then writes in that result.
    may_overwrite: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)  # a result, and the buffer whose memory it takes

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, *self.writes]

    @property
    def needs_64_bits(self) -> bool:
        return any(math.prod(buffer.shape) >= 2**31 - 2**20 for buffer in self.buffers)


@dataclass(eq=False)
class RowKernel(Kernel):
    """Pointwise operators, pools and reductions, over rows and columns. Reductions run along the columns."""

    kind = "fused"
    domain: Domain
    resident: bool  # a block holds its columns in registers, so no statement loops over them
    lanes: int  # rows that lie side by side in memory and that one C++ task takes together


@dataclass(eq=False)
class PackKernel(Kernel):
    """Copies a convolution's input to 16 bits, channels last, with zero borders.

    fp32 input becomes fp16, which has TF32's mantissa but not its range. The first launch copies the values as they
    are and notes the largest in `peaks`. The second copies a sample again, scaled, if they did not suit fp16. So the
    usual case reads the input once.
    """

    kind = "pack"
    packed: Buffer  # [batch, *space, padded channels]
    channels: int
    block_channels: int
    parts: int  # programs for each sample
    inside: list[Bound]  # where a packed pixel is no border
    value: Value = 0.0
    peaks: Buffer | None = None
    scales: Buffer | None = None

    @property
    def padded_channels(self) -> int:
        return self.packed.shape[-1]

    @property
    def pixels(self) -> int:
        return math.prod(self.packed.shape[1:-1])


@dataclass(eq=False)
class ConvKernel(Kernel):
    """An implicit GEMM and its epilogue. M is the output channels, N the output pixels, K the taps and inputs."""

    kind = "conv"
    gemm: ImplicitGemm
    pack: PackKernel
    chunk: int | None = None  # the columns behind each partial result, if it reduces over space

    @property
    def axes(self) -> list[Axis]:
        return self.gemm.axes

    @property
    def batch(self) -> int:
        return self.gemm.conv.shape[0]

    @property
    def channels(self) -> int:
        return self.gemm.conv.shape[1]

    @property
    def columns(self) -> int:
        return math.prod(axis.columns for axis in self.axes)

    @property
    def depth(self) -> int:
        return math.prod(axis.taps for axis in self.axes) * self.pack.padded_channels

    @property
    def folded(self) -> int:
        return self.axes[-1].folded

    @property
    def pooled_in_tile(self) -> int:
        return self.axes[-1].pool if self.axes[-1].in_tile else 1

    @property
    def steps(self) -> int:
        """The outputs that one column stands for: a pool's window, or the phases of a transposed convolution."""
        return math.prod(axis.step for axis in self.axes)

    @property
    def grid_steps(self) -> int:
        return 1 if self.gemm.pool else self.steps  # a pool loops over them instead

    @property
    def within_step(self) -> Position:
        return unflat(Index.of("step", self.steps), [axis.step for axis in self.axes])

    @property
    def output_pixel(self) -> Position:
        """The position in the convolution's output that a column and a step stand for."""
        columns = unflat(Index.of("column", self.columns), [axis.columns for axis in self.axes])
        places = zip(columns, self.within_step, self.axes, strict=True)
        return tuple(column * axis.step + within for column, within, axis in places)


@dataclass(frozen=True)
class Schedule:
    """All that code generation needs to know about a program."""

    language: str
    forward: list[Step]
    outputs: list[Buffer]
    derive: list[Step]  # these depend on weights alone, so they run again only when a weight changes
    derived: list[Buffer]  # what `forward` reads of their results
    watched: list[Buffer]  # the weights that they read

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.forward if isinstance(step, Kernel)]
