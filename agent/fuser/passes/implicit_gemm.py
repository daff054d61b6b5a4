"""Builds a convolution's two kernels: one packs its input, and one is the implicit GEMM with its epilogue."""

import math

import torch

from agent.fuser.ir.geometry import ImplicitGemm, packed_channels, power_of_two
from agent.fuser.ir.graph import Node, Shape, make
from agent.fuser.ir.index import Index, Position, broadcast, flat, unflat
from agent.fuser.ir.loops import Bound, Buffer, Mainloop, Mask, Pool, Reduce, StorePartials, Value, within
from agent.fuser.ir.schedule import ConvKernel, PackKernel
from agent.fuser.passes.inlining import KernelBuilder, Memory, summand
from agent.fuser.passes.tiles import conv_tiles, pack_tiles

MOST_CHANNELS_IN_TILE = 128
_CHUNK = 1024  # columns behind each partial result of a reduction over space
_K_PADDING = 128  # packed weights are padded to the largest BLOCK_K
_PACK_PROGRAMS = 4096  # enough to fill a GPU, and few enough that the second launch, which mostly idles, is brief


class PackBuilder(KernelBuilder):
    """Builds the kernel that packs `x` to the spatial shape `sizes`, with `borders` zeros before it."""

    kernel: PackKernel

    def __init__(self, memory: Memory, x: Node, borders: Shape, sizes: Shape) -> None:
        (batch, channels), pixels = x.shape[:2], math.prod(sizes)
        scaled = x.dtype == torch.float32
        shape = (batch, *sizes, packed_channels(channels))
        packed = memory.allocate("packed", shape, torch.float16 if scaled else x.dtype)
        block_channels = min(64, power_of_two(shape[-1]))
        parts = max(1, min(_PACK_PROGRAMS // batch, pixels * block_channels // 8192))
        padded = unflat(Index.of("pixel", pixels), sizes)
        space = [index + -border for index, border in zip(padded, borders, strict=True)]
        inside = [bound for pair in zip(space, x.shape[2:], strict=True) for bound in within(*pair)]
        kernel = PackKernel(packed, channels, block_channels, parts, inside, writes=[packed])
        kernel.configs = pack_tiles(block_channels)
        super().__init__(memory, kernel)

        channel = Index.of("channel", channels)
        position = (Index.of("sample", batch), channel, *space)
        kernel.value = self.guarded(x, position, [Mask("inside", "pixel"), Bound(channel, channels)])
        if scaled:
            kernel.peaks = memory.allocate("peaks", (batch, parts), torch.float32)
            kernel.scales = memory.allocate("scales", (batch,), torch.float32)
            kernel.writes += [kernel.peaks, kernel.scales]
            kernel.launches = [{"AGAIN": 0}, {"AGAIN": 1}]


class ConvBuilder(KernelBuilder):
    """Builds an implicit GEMM, and as its epilogue all that lies between the convolution and what is stored."""

    kernel: ConvKernel

    def __init__(self, memory: Memory, gemm: ImplicitGemm, pack: PackKernel) -> None:
        kernel = ConvKernel(gemm, pack)
        kernel.configs = conv_tiles(kernel)
        super().__init__(memory, kernel)
        self._gemm = gemm
        self._sample, self._channel = Index.of("sample", kernel.batch), Index.of("channel", kernel.channels)
        self._pooled = gemm.pool is not None  # whether the values being worked on come after the pool

    def store_result(self, node: Node) -> None:
        position = self._position(node)
        self.store(node, flat(position, node.shape), self.value(node, position))

    def store_partials(self, node: Node, op: str) -> list[Buffer]:
        """Reduce a node over each chunk of columns, into [batch, channels, chunks]."""
        kernel, value = self.kernel, self.value(node, self._position(node))
        kernel.chunk = _CHUNK
        parts = math.ceil(kernel.columns / _CHUNK) * kernel.grid_steps
        shape = (kernel.batch, node.shape[1], parts)
        offset = flat((self._sample, self._position(node)[1], Index.of("part", parts)), shape)
        names = ["count", "mean", "squares"] if op == "var" else ["total"]
        buffers = [self.memory.allocate(name, shape, torch.float32) for name in names]
        kernel.writes += buffers
        self.add(StorePartials(op, value, buffers, offset))
        self.note(op)
        return buffers

    def owns(self, node: Node) -> bool:
        over_channels = node.is_reduction and node.detail == (1,) and node.args[0].shape[1] == self.kernel.channels
        return node in (self._gemm.conv, self._gemm.pool) or (over_channels and self._gemm.reduces_channels)

    def own_value(self, node: Node, position: Position) -> Value | None:
        if not self.owns(node) or len(node.shape) != len(self._gemm.conv.shape) or position != self._position(node):
            return None
        if node.is_reduction:
            return self._over_channels(node)
        if node is self._gemm.conv:
            return None if self._pooled else self._convolution()
        return self._pool(node) if self._pooled else None

    def _position(self, node: Node) -> Position:
        space = self._gemm.space
        pixel = unflat(Index.of("pooled", math.prod(space)), space) if self._pooled else self.kernel.output_pixel
        return (self._sample, *broadcast((self._channel,), node.shape[1:2]), *pixel)

    def _convolution(self) -> Value:
        kernel, pack = self.kernel, self.kernel.pack
        weights, weight_scales = self._packed_weights()
        kernel.reads += [buffer for buffer in (pack.packed, weights) if buffer not in kernel.reads]
        accumulator = self.add(Mainloop(weights))
        self.note("conv")
        if pack.scales is None:
            return accumulator
        scale = self.apply("mul", self.load(weight_scales, self._channel), self.load(pack.scales, self._sample))
        return self.apply("mul", accumulator, scale)

    def _packed_weights(self) -> tuple[Buffer, Buffer]:
        kernel, conv = self.kernel, self._gemm.conv
        block_m = max(config["BLOCK_M"] for config in kernel.configs)
        channels = math.ceil(kernel.channels / block_m) * block_m
        depth = math.ceil(kernel.depth / _K_PADDING) * _K_PADDING
        phases = math.prod(axis.phases // axis.folded for axis in kernel.axes)
        ordered = "{0}.transpose(0, 1)" if conv.detail.transposed else "{0}"
        tables = [axis.tap_table() for axis in kernel.axes]
        code = (
            f"_pack_weights({ordered}, {tables}, {channels}, {kernel.pack.padded_channels}, {depth}, {kernel.folded})"
        )
        both = make("call", [conv.args[1]], (), conv.args[1].dtype, code)
        packed = make("call", [both], (phases, channels * kernel.folded, depth), kernel.pack.packed.dtype, "{0}[0]")
        scales = make("call", [both], (channels,), torch.float32, "{0}[1]")
        return self.memory.contiguous(packed), self.memory.contiguous(scales)

    def _pool(self, node: Node) -> Value:
        self._pooled = False
        with self.nested(loops=self.kernel.steps > 1) as body:
            value = self.value(node.args[0], self._position(node))
        self._pooled = True
        self.note(node.op)
        if node.op == "max_pool":
            return self.add(Pool("maximum", body, value, node.shape[1]))
        total = self.add(Pool("add", body, value, node.shape[1]))
        return self.apply("mul", total, 1 / math.prod(node.detail.kernel))

    def _over_channels(self, node: Node) -> Value:
        term = summand(node)
        value = self.value(term, self._position(term))
        self.note(node.op)
        return self.add(Reduce(node.op, [], value))
