"""The pass before a fused convolution: its input, channels last, with zero borders, in 16 bits."""

import math

import torch

from agent.fuser.codegen.kernel import Kernel, Memory, conjunction
from agent.fuser.codegen.render import render
from agent.fuser.ir.geometry import packed_channels
from agent.fuser.ir.graph import Node, Shape
from agent.fuser.ir.index import Index, unflat
from agent.fuser.passes.tiles import pack_tiles, power_of_two

_PROGRAMS = (
    4096  # enough to fill a GPU, and few enough that the second launch, which mostly has nothing to do, is brief
)


class PackKernel(Kernel):
    """fp32 input becomes fp16, which has TF32's mantissa but not its range.

    The first launch copies the values as they are and notes the largest. The second copies a sample again, scaled,
    if they did not suit fp16. So the usual case reads the input once.
    """

    kind = "pack"

    def __init__(self, memory: Memory, x: Node, borders: Shape, sizes: Shape) -> None:
        super().__init__(memory)
        self.batch, self.channels, self.padded_channels = x.shape[0], x.shape[1], packed_channels(x.shape[1])
        self.pixels = math.prod(sizes)
        self.block_channels = min(64, power_of_two(self.padded_channels))
        self.scaled = x.dtype == torch.float32
        self.parts = max(1, min(_PROGRAMS // self.batch, self.pixels * self.block_channels // 8192))
        self.grid = str(self.batch * self.parts)
        self.configs = pack_tiles(self.block_channels)

        padded = unflat(Index.of("pixel", self.pixels), sizes)
        space = [index + -border for index, border in zip(padded, borders, strict=True)]
        inside = [test for index, size in zip(space, x.shape[2:], strict=True) for test, _ in self._within(index, size)]
        self.inside = conjunction([f"pixel < {self.pixels}", *inside])
        guards = [("inside", frozenset(["pixel"])), (f"channel < {self.channels}", frozenset(["channel"]))]
        self.result = self._guarded(
            x, (Index.of("sample", self.batch), Index.of("channel", self.channels), *space), guards
        )
        self.packed = memory.allocate(
            "packed", (self.batch, *sizes, self.padded_channels), torch.float16 if self.scaled else x.dtype
        )
        self.writes = {self.packed: Index()}
        if self.scaled:
            self.peaks = memory.allocate("peaks", (self.batch, self.parts), torch.float32)
            self.scales = memory.allocate("scales", (self.batch,), torch.float32)
            self.writes |= {self.peaks: Index(), self.scales: Index()}
            self.launches = [{"AGAIN": 0}, {"AGAIN": 1}]

    def source(self) -> str:
        return render("pack.py.jinja", kernel=self, parts_block=power_of_two(self.parts))
