"""A convolution as an implicit matrix product on tensor cores, with the rest of its chain applied to each tile."""

import math
from dataclasses import dataclass

import torch

from agent.fuser.codegen.kernel import Buffer, Kernel, Memory, conjunction, stem_of, summand
from agent.fuser.codegen.pack import PackKernel
from agent.fuser.codegen.render import render
from agent.fuser.ir.geometry import axes_of
from agent.fuser.ir.graph import Node, make
from agent.fuser.ir.index import Index, Position, broadcast, flat, unflat
from agent.fuser.ir.operators import REDUCTIONS
from agent.fuser.passes.tiles import conv_tiles

MOST_CHANNELS_IN_TILE = 128
_CHUNK = 1024  # columns behind each partial result of a reduction over space
_DEPTH_PADDING = 128  # packed weights are padded to the deepest tile


@dataclass(frozen=True)
class Chain:
    """A convolution, and the pool after it if there is one."""

    conv: Node
    pool: Node | None = None
    mixes_channels: bool = False  # a reduction over channels lies on the way

    @property
    def space(self) -> tuple[int, ...]:
        return (self.pool or self.conv).shape[2:]


class ConvKernel(Kernel):
    """A tile is [channels, columns], where the columns run through the output's pixels."""

    kind = "conv"

    def __init__(self, memory: Memory, chain: Chain, pack: PackKernel) -> None:
        super().__init__(memory)
        self.chain, self.pack, self.axes = chain, pack, axes_of(chain.conv, chain.pool)
        last = self.axes[-1]
        self.batch, self.channels = chain.conv.shape[:2]
        self.folded, self.pooled_in_tile = last.folded, last.pool if last.in_tile else 1
        self.columns = math.prod(axis.columns for axis in self.axes)
        self.depth = math.prod(axis.taps for axis in self.axes) * pack.padded_channels
        self.steps = math.prod(axis.step for axis in self.axes)
        self.grid_steps = 1 if chain.pool else self.steps  # a pool loops over them instead
        self.chunk = "BLOCK_N"
        self.before: list[str] = []
        self.after: list[str] = []
        self.configs = conv_tiles(
            self.channels, self.folded, self.columns, self.depth, pack.padded_channels, chain.mixes_channels
        )

        self._sample, self._channel = Index.of("sample", self.batch), Index.of("channel", self.channels)
        self._within_step = unflat(Index.of("step", self.steps), [axis.step for axis in self.axes])
        sizes = [axis.columns for axis in self.axes]
        columns = zip(unflat(Index.of("column", self.columns), sizes), self._within_step, self.axes, strict=True)
        self._conv_space = tuple(column * axis.step + within for column, within, axis in columns)
        self._final_space = (
            unflat(Index.of("pooled", math.prod(chain.space)), chain.space) if chain.pool else self._conv_space
        )
        self._space = self._final_space  # that of the values being worked on
        overhang = zip(self._conv_space, self.axes, strict=True)
        self.in_range = conjunction(
            [f"column < {self.columns}", *(test for i, a in overhang for test, _ in self._within(i, a.outputs))]
        )

    @property
    def _valid(self) -> str:
        return "in_range" if self._space is self._conv_space else "pooled_in_range"

    def source(self) -> str:
        return render("conv.py.jinja", kernel=self, pixels=math.prod(self.chain.space))

    def store(self, node: Node) -> None:
        position = self._position(node)
        offset, value = flat(position, node.shape), self.value(node, position)
        buffer = self.results[node] = self.memory.allocate(stem_of(node), node.shape, node.dtype)
        self.writes[buffer] = offset
        self.emit(
            f"tl.store({buffer.name} + ({offset.code()}), {value}, {conjunction([*self.bounds(offset), self._valid])})"
        )
        self._set_grid()

    def store_partials(self, node: Node, op: str) -> list[Buffer]:
        """Reduce a node over each chunk of columns, into [batch, channels, chunks]. `var` gives count, mean and M2."""
        value, valid = self.value(node, self._position(node)), self._valid
        rows = "BLOCK_M" if node.shape[1] > 1 else "1"
        if op == "var":
            names = ["count", "mean", "squares"]
            self.before += [f"{name} = tl.zeros([{rows}, 1], tl.float32)" for name in names]
            self.emit(f"count, mean, squares = _add_moments(count, mean, squares, {value}, {valid})")
        else:
            names, reduction = ["total"], REDUCTIONS[op]
            identity = self.number(reduction.identity)
            self.before.append(f"total = tl.full([{rows}, 1], {identity}, tl.float32)")
            tile = self.let(reduction.triton.format(f"tl.where({valid}, {value}, {identity})", 1))
            self.emit(f"total = {self.apply(reduction.combine, 'total', tile)}")
        self.operators[op] = None
        self.chunk = str(_CHUNK)
        parts = math.ceil(self.columns / _CHUNK) * self.grid_steps
        shape = (self.batch, node.shape[1], parts)
        offset = flat((self._sample, self._position(node)[1], Index.of("part", parts)), shape)
        buffers = [self.memory.allocate(name, shape, torch.float32) for name in names]
        for name, buffer in zip(names, buffers, strict=True):
            self.writes[buffer] = offset
            address = f"{buffer.name} + ({offset.code()})" + " + tl.zeros([1, 1], tl.int32)" * (rows == "1")
            self.after.append(f"tl.store({', '.join([address, name, *self.bounds(offset)])})")
        self._set_grid()
        return buffers

    def bounds(self, offset: Index) -> list[str]:
        ragged = any(self.channels % config["BLOCK_M"] for config in self.configs)
        conditions = [f"channel < {self.channels}"] * ("channel" in offset.variables and ragged)
        return conditions + [self._valid] * bool(offset.variables & {"column", "pooled"})

    def owns(self, node: Node) -> bool:
        across_channels = node.is_reduction and node.detail == (1,) and node.args[0].shape[1] == self.channels
        return node in (self.chain.conv, self.chain.pool) or (across_channels and self.chain.mixes_channels)

    def own_value(self, node: Node, position: Position) -> str | None:
        if not self.owns(node) or len(node.shape) != len(self.chain.conv.shape) or position != self._position(node):
            return None
        if node.is_reduction:
            return self._across_channels(node)
        if node is self.chain.conv:
            return self._product() if self._space is self._conv_space else None
        return self._pool(node) if self._space is self._final_space else None

    def _position(self, node: Node) -> Position:
        return (self._sample, *broadcast((self._channel,), node.shape[1:2]), *self._space)

    def _product(self) -> str:
        pack, axes = self.pack, self.axes
        sizes = [axis.columns // axis.folded for axis in axes]
        columns = zip(unflat(Index.of("pixel", math.prod(sizes)), sizes), self._within_step, axes, strict=True)
        first = flat([axis.first_read(column, within) for column, within, axis in columns], pack.packed.shape[1:-1])
        taps = unflat(Index.of("tap", math.prod(axis.taps for axis in axes)), [axis.taps for axis in axes])
        tap = flat([index * axis.tap_step for index, axis in zip(taps, axes, strict=True)], pack.packed.shape[1:-1])
        phases = [axis.phases // axis.folded for axis in axes]
        phase = flat(
            [divmod(within, count)[1] for within, count in zip(self._within_step, phases, strict=True)], phases
        )

        weights, weight_scales = self._packed_weights(math.prod(phases))
        self.reads |= {buffer: set() for buffer in (pack.packed, weights)}
        rows, depth = weights.shape[1:]
        self.emit(
            *render(
                "mainloop.py.jinja",
                kernel=self,
                weights=weights,
                first=first,
                tap=tap,
                slab=phase * (rows * depth),
                pixels=math.prod(sizes),
            ).splitlines()
        )
        self.operators["conv"] = None
        if not pack.scaled:
            return self.let("product")
        scale = self.let(f"{self.load(weight_scales, self._channel)} * {self.load(pack.scales, self._sample)}")
        return self.let(f"product * {scale}")

    def _packed_weights(self, phases: int) -> tuple[Buffer, Buffer]:
        weight, pack = self.chain.conv.args[1], self.pack
        channels = math.ceil(self.channels / (widest := max(c["BLOCK_M"] for c in self.configs))) * widest
        depth = math.ceil(self.depth / _DEPTH_PADDING) * _DEPTH_PADDING
        ordered = "{0}.transpose(0, 1)" if self.chain.conv.detail.transposed else "{0}"
        sizes = f"{channels}, {pack.padded_channels}, {depth}, {self.folded}"
        both = make(
            "call",
            [weight],
            (),
            weight.dtype,
            f"_pack_weights({ordered}, {[a.tap_table() for a in self.axes]}, {sizes})",
        )
        packed = make("call", [both], (phases, channels * self.folded, depth), pack.packed.dtype, "{0}[0]")
        return self.memory.contiguous(packed), self.memory.contiguous(
            make("call", [both], (channels,), torch.float32, "{0}[1]")
        )

    def _pool(self, node: Node) -> str:
        combine, name = "maximum" if node.op == "max_pool" else "add", self.fresh("pool")

        def one_step() -> str:
            self._space = self._conv_space
            value = self.value(node.args[0], self._position(node))
            self._space = self._final_space
            for _ in range(self.pooled_in_tile.bit_length() - 1):
                left, right = self.fresh("v"), self.fresh("v")
                self.emit(
                    f"{left}, {right} = tl.split(tl.reshape({value}, [{value}.shape[0], {value}.shape[1] // 2, 2]))"
                )
                value = self.let(self.apply(combine, left, right))
            return value

        if self.steps == 1:
            self.emit(f"{name} = {one_step()}")
        else:
            shape = f"[{'BLOCK_M' if node.shape[1] > 1 else 1}, BLOCK_N // {self.pooled_in_tile}]"
            self.emit(f"{name} = tl.full({shape}, {self.number(0 if combine == 'add' else -math.inf)}, tl.float32)")
            with self.block(f"for step in range({self.steps})"):
                self.emit(f"{name} = {self.apply(combine, name, one_step())}")
        self.operators[node.op] = None
        return name if combine == "maximum" else self.let(f"{name} * {self.number(1 / math.prod(node.detail.kernel))}")

    def _across_channels(self, node: Node) -> str:
        reduction, term = REDUCTIONS[node.op], summand(node)
        tile = self.value(term, self._position(term))
        if self.bounds(self._channel):
            tile = f"tl.where(channel < {self.channels}, {tile}, {self.number(reduction.identity)})"
        self.operators[node.op] = None
        return self.let(reduction.triton.format(tile, 0) + f" / {self.channels}" * reduction.averages)

    def _set_grid(self) -> None:
        chunk = "tiles['BLOCK_N']" if self.chunk == "BLOCK_N" else self.chunk
        blocks = f"triton.cdiv({self.columns}, {chunk}) * triton.cdiv({self.channels}, tiles['BLOCK_M'])"
        self.grid = f"{self.batch * self.grid_steps} * {blocks}"
