"""Pointwise operators, pools and reductions in Triton."""

from contextlib import AbstractContextManager, nullcontext

from agent.fuser.codegen.kernel import Buffer, Memory, conjunction, summand
from agent.fuser.codegen.render import render
from agent.fuser.codegen.rows import Domain, RowsKernel
from agent.fuser.ir.graph import Node
from agent.fuser.ir.index import Index, Position, flat
from agent.fuser.ir.operators import REDUCTIONS
from agent.fuser.passes.tiles import power_of_two, row_tiles

LONGEST_RESIDENT_ROW = 16384  # still fits in one block's registers


class TritonRows(RowsKernel):
    def __init__(self, memory: Memory, target: Node, domain: Domain) -> None:
        super().__init__(memory, target, domain)
        self.loops = domain.reduces and not self.can_scan(domain)
        self.configs = row_tiles(domain, self.loops)
        self.grid = f"triton.cdiv({domain.height}, tiles['BLOCK_M'])"
        if not domain.reduces:
            self.grid += f" * triton.cdiv({domain.width}, tiles['BLOCK_N'])"

    @staticmethod
    def can_scan(domain: Domain) -> bool:
        """Whether whole rows stay in registers. Rows that lie side by side must be taken several at a time."""
        return power_of_two(domain.width) * min(16, domain.lanes) <= LONGEST_RESIDENT_ROW

    def source(self) -> str:
        return render("rows.py.jinja", kernel=self)

    def write(self) -> None:
        target, (position, offset) = self.target, self.at(self.lead, self.per_row)
        self.reduce_ahead(self.lead)
        with self._over_columns() if self.loops and not self.per_row else nullcontext():
            if target.op == "joined":
                for number, part in enumerate(target.args):
                    offset = flat(position, target.shape) + number * part.shape[-1]
                    self._store(target, offset, self.value(part, position))
            else:
                self._store(target, offset, self.value(target, position))

    def store_per_row(self, node: Node) -> Buffer:
        position, offset = self.at(node, per_row=True)
        self._store(node, offset, self.value(node, position))
        return self.results[node]

    def bounds(self, offset: Index) -> list[str]:
        sizes = {"row": (self.domain.height, "BLOCK_M"), "column": (self.domain.width, "BLOCK_N")}
        ragged = [name for name, (size, block) in sizes.items() if any(size % config[block] for config in self.configs)]
        return [f"{name} < {sizes[name][0]}" for name in ragged if name in offset.variables]

    def own_value(self, node: Node, position: Position) -> str | None:
        if node.op == "cumsum" and self.owns(node) and flat(position, node.shape) == self.at(node, per_row=False)[1]:
            self.operators[node.op] = None
            return self.let(f"tl.cumsum({self._padded(node.args[0], 0)}, 1)")
        return super().own_value(node, position)

    def reduce(self, node: Node) -> str:
        reduction, term = REDUCTIONS[node.op], summand(node)
        if self.loops:
            tile = self.fresh("partial")
            self.emit(f"{tile} = tl.full([BLOCK_M, BLOCK_N], {self.number(reduction.identity)}, tl.float32)")
            with self._over_columns():
                self.emit(f"{tile} = {self.apply(reduction.combine, tile, self._padded(term, reduction.identity))}")
        else:
            tile = self._padded(term, reduction.identity)
        return self.let(reduction.triton.format(tile, 1) + f" / {self.domain.width}.0" * reduction.averages)

    def _padded(self, node: Node, identity: float) -> str:
        value = self.value(node, self.at(node, per_row=False)[0])
        return f"tl.where(column < {self.domain.width}, {value}, {self.number(identity)})"

    def _over_columns(self) -> AbstractContextManager[None]:
        return self.block(f"for start in range(0, {self.domain.width}, BLOCK_N)", "column = start + columns")

    def _store(self, node: Node, offset: Index, value: str) -> None:
        buffer, conditions = self.results.get(node) or self.output(node, offset), self.bounds(offset)
        address = (
            f"{buffer.name} + ({offset.code()})" if offset.variables else f"{buffer.name} + tl.zeros([1, 1], tl.int32)"
        )
        self.emit(f"tl.store({address}, {value}{f', {conjunction(conditions)}' if conditions else ''})")
