"""Prints a convolution's two Triton kernels. The GEMM's tile is [BLOCK_M channels, BLOCK_N columns of pixels]."""

import math

from agent.fuser.codegen.render import render
from agent.fuser.codegen.triton import TritonPrinter, conjunction
from agent.fuser.ir.geometry import power_of_two
from agent.fuser.ir.index import Index, flat, unflat
from agent.fuser.ir.loops import Buffer, Mainloop, Pool, Reduce, Statement, Store, StorePartials, within
from agent.fuser.ir.operators import REDUCTIONS
from agent.fuser.ir.schedule import ConvKernel, PackKernel


class PackPrinter(TritonPrinter):
    def __init__(self, kernel: PackKernel) -> None:
        super().__init__()
        self._kernel = kernel

    def source(self) -> str:
        kernel = self._kernel
        self.print(kernel.body)
        return render(
            "pack.py.jinja",
            kernel=kernel,
            lines=self.lines,
            value=self.code(kernel.value),
            inside=conjunction([f"pixel < {kernel.pixels}", *map(self.condition, kernel.inside)]),
            parts_block=power_of_two(kernel.parts),
        )

    def grid(self) -> str:
        return str(self._kernel.packed.shape[0] * self._kernel.parts)


class ConvPrinter(TritonPrinter):
    def __init__(self, kernel: ConvKernel) -> None:
        super().__init__()
        self._kernel = kernel
        self._in_range = "pooled_in_range" if kernel.gemm.pool else "in_range"  # the mask of the current tile's columns
        self._before: list[str] = []  # these go before and after the loop over a chunk's tiles
        self._after: list[str] = []

    def source(self) -> str:
        kernel = self._kernel
        self.print(kernel.body)
        pixel = zip(kernel.output_pixel, kernel.axes, strict=True)
        overhang = [self.condition(bound) for index, axis in pixel for bound in within(index, axis.outputs)]
        return render(
            "conv.py.jinja",
            kernel=kernel,
            before=self._before,
            lines=self.lines,
            after=self._after,
            chunk=kernel.chunk or "BLOCK_N",
            in_range=conjunction([f"column < {kernel.columns}", *overhang]),
            pixels=math.prod(kernel.gemm.space),
        )

    def grid(self) -> str:
        kernel = self._kernel
        chunk = kernel.chunk or "tiles['BLOCK_N']"
        blocks = f"triton.cdiv({kernel.columns}, {chunk}) * triton.cdiv({kernel.channels}, tiles['BLOCK_M'])"
        return f"{kernel.batch * kernel.grid_steps} * {blocks}"

    def masks(self, offset: Index) -> list[str]:
        masks = []
        if "channel" in offset.variables and self._channels_overhang():
            masks.append(f"channel < {self._kernel.channels}")
        if offset.variables & {"column", "pooled"}:
            masks.append(self._in_range)
        return masks

    def statement(self, statement: Statement) -> str:
        match statement:
            case Mainloop(weights):
                return self._mainloop(weights)
            case Pool():
                return self._pool(statement)
            case Reduce():
                return self._over_channels(statement)
            case Store(buffer, offset, value):
                mask = conjunction([*self.masks(offset), self._in_range])
                self.emit(f"tl.store({buffer.name} + ({offset.code()}), {self.code(value)}, {mask})")
                return ""
            case StorePartials():
                self._store_partials(statement)
                return ""
        return super().statement(statement)

    def _channels_overhang(self) -> bool:
        return any(self._kernel.channels % config["BLOCK_M"] for config in self._kernel.configs)

    def _mainloop(self, weights: Buffer) -> str:
        kernel, axes, packed_space = self._kernel, self._kernel.axes, self._kernel.pack.packed.shape[1:-1]
        sizes = [axis.columns // axis.folded for axis in axes]
        columns = zip(unflat(Index.of("pixel", math.prod(sizes)), sizes), kernel.within_step, axes, strict=True)
        first = flat([axis.first_read(column, step) for column, step, axis in columns], packed_space)
        taps = unflat(Index.of("tap", math.prod(axis.taps for axis in axes)), [axis.taps for axis in axes])
        tap = flat([index * axis.tap_step for index, axis in zip(taps, axes, strict=True)], packed_space)
        phases = [axis.phases // axis.folded for axis in axes]
        phase = flat([divmod(step, count)[1] for step, count in zip(kernel.within_step, phases, strict=True)], phases)
        slab = phase * math.prod(weights.shape[1:])
        mainloop = render(
            "mainloop.py.jinja",
            kernel=kernel,
            weights=weights,
            first=first,
            tap=tap,
            slab=slab,
            pixels=math.prod(sizes),
        )
        self.emit(*mainloop.splitlines())
        return "accumulator"

    def _pool(self, pool: Pool) -> str:
        kernel, name = self._kernel, self.fresh("pool")
        if kernel.steps == 1:
            self.emit(f"{name} = {self._pool_within_tile(pool)}")
            return name
        shape = f"[{'BLOCK_M' if pool.channels > 1 else 1}, BLOCK_N // {kernel.pooled_in_tile}]"
        self.emit(f"{name} = tl.full({shape}, {self.number(0 if pool.combine == 'add' else -math.inf)}, tl.float32)")
        with self.indented(f"for step in range({kernel.steps}):"):
            self.emit(f"{name} = {self.apply(pool.combine, name, self._pool_within_tile(pool))}")
        return name

    def _pool_within_tile(self, pool: Pool) -> str:
        self._in_range = "in_range"
        self.print(pool.body)
        self._in_range = "pooled_in_range"
        value = self.code(pool.value)
        for _ in range(self._kernel.pooled_in_tile.bit_length() - 1):
            left, right = self.fresh("v"), self.fresh("v")
            self.emit(f"{left}, {right} = tl.split(tl.reshape({value}, [{value}.shape[0], {value}.shape[1] // 2, 2]))")
            value = self.let(self.apply(pool.combine, left, right))
        return value

    def _over_channels(self, statement: Reduce) -> str:
        reduction, tile, channels = REDUCTIONS[statement.op], self.code(statement.value), self._kernel.channels
        if self._channels_overhang():
            tile = f"tl.where(channel < {channels}, {tile}, {self.number(reduction.identity)})"
        total = reduction.triton.format(tile, 0)
        return self.let(f"{total} / {channels}" if reduction.averages else total)

    def _store_partials(self, statement: StorePartials) -> None:
        value, offset = self.code(statement.value), statement.offset
        per_channel = statement.buffers[0].shape[1] > 1
        shape = "[BLOCK_M, 1]" if per_channel else "[1, 1]"
        if statement.op == "var":
            names = ["count", "mean", "squares"]
            self._before += [f"{name} = tl.zeros({shape}, tl.float32)" for name in names]
            self.emit(f"count, mean, squares = _add_moments(count, mean, squares, {value}, {self._in_range})")
        else:
            names, reduction = ["total"], REDUCTIONS[statement.op]
            identity = self.number(reduction.identity)
            self._before.append(f"total = tl.full({shape}, {identity}, tl.float32)")
            tile = self.let(reduction.triton.format(f"tl.where({self._in_range}, {value}, {identity})", 1))
            self.emit(f"total = {self.apply(reduction.combine, 'total', tile)}")
        place = f"({offset.code()})" if per_channel else f"({offset.code()}) + tl.zeros([1, 1], tl.int32)"
        for name, buffer in zip(names, statement.buffers, strict=True):
            self._after.append(f"tl.store({', '.join([f'{buffer.name} + {place}', name, *self.masks(offset)])})")
