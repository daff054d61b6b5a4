"""Prints row kernels in Triton. A value is a tile of [BLOCK_M rows, BLOCK_N columns], or broadcasts to one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from agent.fuser.codegen.printer import Printer, shortest_fp32
from agent.fuser.codegen.render import render
from agent.fuser.ir.index import Index
from agent.fuser.ir.loops import Load, Loop, Reduce, Scan, Select, Statement, Store, Value
from agent.fuser.ir.operators import REDUCTIONS
from agent.fuser.ir.schedule import RowKernel


class TritonPrinter(Printer):
    """What all Triton kernels share: masked loads and selects."""

    language, divide = "triton", "//"

    def source(self) -> str:
        raise NotImplementedError

    def grid(self) -> str:
        """Code for the number of programs, given the chosen config as `tiles`."""
        raise NotImplementedError

    def masks(self, offset: Index) -> list[str]:
        """The conditions under which the variables in an offset are in range, where a tile can overhang."""
        return []

    def statement(self, statement: Statement) -> str:
        match statement:
            case Load(buffer, offset, conditions):
                masks = [*self.masks(offset), *map(self.condition, conditions)]
                address = f"{buffer.name} + ({offset.code()})"
                load = f"tl.load({address}, {conjunction(masks)}, 0)" if masks else f"tl.load({address})"
                return self.let(load if buffer.dtype == torch.float32 else f"{load}.to(tl.float32)")
            case Select(bounds, value, otherwise):
                test = conjunction(list(map(self.condition, bounds)))
                return self.let(f"tl.where({test}, {self.code(value)}, {self.code(otherwise)})")
        return super().statement(statement)

    def number(self, value: float) -> str:
        value = shortest_fp32(value)
        return repr(value) if math.isfinite(value) else f'float("{value}")'

    def assign(self, name: str, code: str) -> str:
        return f"{name} = {code}"


class RowPrinter(TritonPrinter):
    def __init__(self, kernel: RowKernel) -> None:
        super().__init__()
        self._kernel, self._domain = kernel, kernel.domain

    def source(self) -> str:
        self.print(self._kernel.body)
        return render("rows.py.jinja", kernel=self._kernel, lines=self.lines)

    def grid(self) -> str:
        rows = f"triton.cdiv({self._domain.height}, tiles['BLOCK_M'])"
        return rows if self._domain.reduces else f"{rows} * triton.cdiv({self._domain.width}, tiles['BLOCK_N'])"

    def masks(self, offset: Index) -> list[str]:
        sizes = [("row", self._domain.height, "BLOCK_M"), ("column", self._domain.width, "BLOCK_N")]
        return [
            f"{name} < {size}"
            for name, size, block in sizes
            if name in offset.variables and any(size % config[block] for config in self._kernel.configs)
        ]

    def statement(self, statement: Statement) -> str:
        match statement:
            case Store(buffer, offset, value):
                place = f"({offset.code()})" if offset.variables else "tl.zeros([1, 1], tl.int32)"
                mask = f", {conjunction(masks)}" if (masks := self.masks(offset)) else ""
                self.emit(f"tl.store({buffer.name} + {place}, {self.code(value)}{mask})")
                return ""
            case Loop(body, per_row):
                if per_row or self._kernel.resident:
                    self.print(body)
                else:
                    with self._over_columns():
                        self.print(body)
                return ""
            case Scan(value):
                return self.let(f"tl.cumsum({self._padded(value, 0)}, 1)")
            case Reduce():
                return self._reduce(statement)
        return super().statement(statement)

    def _reduce(self, statement: Reduce) -> str:
        reduction = REDUCTIONS[statement.op]
        if self._kernel.resident:
            self.print(statement.body)
            tile = self._padded(statement.value, reduction.identity)
        else:
            tile = self.fresh("partial")
            self.emit(f"{tile} = tl.full([BLOCK_M, BLOCK_N], {self.number(reduction.identity)}, tl.float32)")
            with self._over_columns():
                self.print(statement.body)
                term = self._padded(statement.value, reduction.identity)
                self.emit(f"{tile} = {self.apply(reduction.combine, tile, term)}")
        total = reduction.triton.format(tile, 1)
        return self.let(f"{total} / {self._domain.width}.0" if reduction.averages else total)

    def _padded(self, value: Value, identity: float) -> str:
        return f"tl.where(column < {self._domain.width}, {self.code(value)}, {self.number(identity)})"

    @contextmanager
    def _over_columns(self) -> Iterator[None]:
        with self.indented(f"for start in range(0, {self._domain.width}, BLOCK_N):"):
            self.emit("column = start + columns")
            yield


def conjunction(conditions: list[str]) -> str:
    unique = list(dict.fromkeys(conditions))
    return unique[0] if len(unique) == 1 else " & ".join(c if c.isidentifier() else f"({c})" for c in unique)
