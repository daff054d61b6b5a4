"""How kernels lay their threads over tensors: as rows and columns, or as a convolution's implicit GEMM.

For a convolution, an `Axis` says which packed input each output needs, and which weight goes with it.
A transposed convolution of stride s is s ordinary convolutions per dimension, one for each phase of the output.
"""

import math
from dataclasses import dataclass

from agent.fuser.ir.graph import Node, Shape
from agent.fuser.ir.index import Index, Position, unflat


@dataclass(frozen=True)
class Domain:
    """A tensor seen as a matrix, whose rows a kernel shares out among its blocks or threads."""

    shape: Shape
    columns: tuple[int, ...]  # the dimensions that make up a row
    reduces: bool

    @property
    def width(self) -> int:
        return math.prod(self.shape[dim] for dim in self.columns)

    @property
    def height(self) -> int:
        return math.prod(self.shape) // self.width

    @property
    def lanes(self) -> int:
        """How many neighbouring rows lie side by side in memory."""
        return math.prod(self.shape[self.columns[-1] + 1 :]) if self.columns else 1

    def position(self, row: Index, column: Index | None) -> Position:
        """Without a column, the position in a reduction's result."""
        kept = [dim for dim in range(len(self.shape)) if dim not in self.columns]
        indices = dict(zip(kept, unflat(row, [self.shape[dim] for dim in kept]), strict=True))
        if column is not None:
            indices |= zip(self.columns, unflat(column, [self.shape[dim] for dim in self.columns]), strict=True)
        return tuple(indices.get(dim, Index()) for dim in range(len(self.shape)))


def domain_of(reduction: Node) -> Domain:
    return Domain(reduction.args[0].shape, reduction.detail, reduces=True)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Axis:
    """One spatial dimension. A tile's columns step through it, and an outer loop or the grid fills in the steps."""

    size: int  # of the input
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    pool: int  # 1 without a pool
    transposed: bool
    innermost: bool

    @property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    @property
    def in_tile(self) -> bool:
        """Neighbouring outputs share a tile, so stores are contiguous. Tiles are cut in powers of two."""
        return self.innermost and self.phases in (1, 2, 4) and self.pool in (1, 2, 4, 8)

    @property
    def folded(self) -> int:
        """The phases that one GEMM computes together, as extra output channels."""
        return self.phases if self.in_tile else 1

    @property
    def step(self) -> int:
        return 1 if self.in_tile else max(self.pool, self.phases)

    @property
    def columns(self) -> int:
        wanted = self.outputs // self.pool * self.pool
        return math.ceil(wanted / (self.step * self.folded)) * self.folded

    @property
    def taps(self) -> int:
        if self.phases == 1:
            return self.kernel
        spans = ((phase + self.padding) // self.stride - self._first(phase) + 1 for phase in range(self.phases))
        return max(1, *spans)

    @property
    def tap_step(self) -> int:
        return self.dilation if self.phases == 1 else 1

    @property
    def border(self) -> int:
        """Zeros before the input in its packed copy. Negative where the start of the input is never read."""
        if self.phases > 1:
            return -self._first(0)
        return self._reach - self.padding if self.transposed else self.padding

    @property
    def packed_size(self) -> int:
        last = self.first_read(Index() + (self.columns // self.folded - 1), Index() + (self.step - 1))
        return last.high + (self.taps - 1) * self.tap_step + 1

    def first_read(self, column: Index, within: Index) -> Index:
        """The packed position of the first tap, for a column of the GEMM and a position within its step."""
        if self.phases == 1:
            return (column * self.step + within) * (1 if self.transposed else self.stride)
        if self.in_tile:
            return column
        shift = self.padding - self._reach + self.stride - 1 + self.border * self.stride
        return column * (self.step // self.stride) + divmod(within + shift, self.stride)[0]

    def tap_table(self) -> list[list[int]]:
        """For each phase and tap, the index into the kernel, or `kernel` where the weight is zero."""
        if self.phases == 1:
            return [list(range(self.kernel))[:: -1 if self.transposed else 1]]
        indices = {index * self.dilation: index for index in range(self.kernel)}
        return [
            [
                indices.get(phase + self.padding - self.stride * (self._first(phase) + tap), self.kernel)
                for tap in range(self.taps)
            ]
            for phase in range(self.phases)
        ]

    @property
    def _reach(self) -> int:
        return (self.kernel - 1) * self.dilation

    def _first(self, phase: int) -> int:
        """The lowest input that output `phase` reads. Folded phases share their reads."""
        return math.ceil(((0 if self.in_tile else phase) + self.padding - self._reach) / self.stride)


@dataclass(frozen=True)
class ImplicitGemm:
    """A convolution, and those parts of its epilogue that shape its tiles."""

    conv: Node
    pool: Node | None = None
    reduces_channels: bool = False  # then one tile must hold all channels

    @property
    def axes(self) -> list[Axis]:
        return axes_of(self.conv, self.pool)

    @property
    def space(self) -> Shape:
        """The spatial shape after the pool."""
        return (self.pool or self.conv).shape[2:]


def axes_of(conv: Node, pool: Node | None) -> list[Axis]:
    window, rank = conv.detail, len(conv.shape) - 2
    pools = pool.detail.kernel if pool else (1,) * rank
    geometry = (conv.args[0].shape[2:], conv.shape[2:], window.kernel, window.stride, window.padding, window.dilation)
    flags = ([window.transposed] * rank, [dim == rank - 1 for dim in range(rank)])
    return list(map(Axis, *geometry, pools, *flags))


def can_fuse_pool(conv: Node, pool: Node) -> bool:
    window = pool.detail
    if len(window.kernel) != len(conv.shape) - 2 or window.kernel != window.stride:
        return False
    whole_phases = all(axis.pool % axis.phases == 0 for axis in axes_of(conv, pool))
    return whole_phases and math.prod(pool.shape[2:]) > 1 and not any(window.padding) and set(window.dilation) == {1}


def packed_channels(channels: int) -> int:
    """Padded so that each pixel's channels can be copied in aligned pieces of 8 or 16 bytes."""
    return 4 if channels <= 4 else math.ceil(channels / 8) * 8
