"""Builds kernels that see their work as rows and columns. Any reductions run along the columns."""

import math

from agent.fuser.ir.geometry import Domain, domain_of, power_of_two
from agent.fuser.ir.graph import Node
from agent.fuser.ir.index import Index, Position, flat, unflat
from agent.fuser.ir.loops import Buffer, Loop, Reduce, Scan, Value
from agent.fuser.ir.schedule import RowKernel
from agent.fuser.passes.inlining import KernelBuilder, Memory, inlined, summand
from agent.fuser.passes.tiles import row_tiles

_LONGEST_RESIDENT_ROW = 16384  # still fits in one block's registers
_SHORTEST_ROW = {"triton": 128, "cpp": 8}  # that is worth vectorising along


def fits_in_registers(domain: Domain, language: str) -> bool:
    """Whether a block can hold whole rows. Rows that lie side by side must be taken several at a time."""
    return language == "triton" and power_of_two(domain.width) * min(16, domain.lanes) <= _LONGEST_RESIDENT_ROW


class RowBuilder(KernelBuilder):
    """Builds the kernel that stores `target`, with every reduction over the domain's rows that it needs."""

    kernel: RowKernel

    def __init__(self, memory: Memory, target: Node, domain: Domain, language: str) -> None:
        resident = fits_in_registers(domain, language) if domain.reduces else language == "triton"
        lanes = domain.lanes if language == "cpp" and domain.reduces else 1
        super().__init__(memory, RowKernel(domain, resident, lanes))
        if language == "triton":
            self.kernel.configs = row_tiles(domain, loops=not resident)
        self._domain = domain
        self._row = Index.of("row", domain.height // lanes) * lanes + Index.of("lane", lanes)
        self._column = Index.of("column", domain.width)
        self._build(target)

    def store_per_row(self, node: Node) -> Buffer:
        """Add one of `reduced`, or a value that follows from those and from weights, to the finished kernel."""
        position, offset = self._at(node, per_row=True)
        with self.nested(loops=self.kernel.lanes > 1) as body:
            self.store(node, offset, self.value(node, position))
        self.add(Loop(body, per_row=True))
        return self.results[node]

    def owns(self, node: Node) -> bool:
        covered = node.is_reduction or (node.op == "cumsum" and self.kernel.resident)
        return covered and domain_of(node) == self._domain

    def own_value(self, node: Node, position: Position) -> Value | None:
        if not self.owns(node):
            return None
        if flat(position, node.shape) != self._at(node, per_row=node.is_reduction)[1]:
            return None
        if node.is_reduction:
            return self.reduced.get(node)
        self.note(node.op)
        return self.add(Scan(self._element(node.args[0])))

    def _build(self, target: Node) -> None:
        lead = _lead_of(target)
        per_row = self._domain.reduces and lead.numel < math.prod(self._domain.shape)
        position, offset = self._at(lead, per_row)
        self._reduce_ahead(lead)
        with self.nested(loops=self.kernel.lanes > 1 if per_row else not self.kernel.resident) as body:
            if target.op == "joined":
                for number, part in enumerate(target.args):
                    place = flat(position, target.shape) + number * part.shape[-1]
                    self.store(target, place, self.value(part, position))
            else:
                self.store(target, offset, self.value(target, position))
        self.add(Loop(body, per_row))
        if lead is target and not per_row:
            in_step = [buffer for buffer, offsets in self.offsets.items() if offsets == {offset}]
            self.kernel.may_overwrite[self.results[target]] = in_step

    def _reduce_ahead(self, node: Node) -> None:
        """Do the reductions that a node needs first, since one loop over the columns cannot start another."""
        for found in inlined(node, self.memory):
            if self.owns(found) and found not in self.reduced:
                self._reduce_ahead(summand(found))
                if found.is_reduction:
                    with self.nested(loops=not self.kernel.resident) as body:
                        value = self._element(summand(found))
                    self.reduced[found] = self.add(Reduce(found.op, body, value))
                    self.note(found.op)

    def _element(self, node: Node) -> Value:
        return self.value(node, self._at(node, per_row=False)[0])

    def _at(self, node: Node, per_row: bool) -> tuple[Position, Index]:
        """This thread's position in a node that has one value per row, or one per element, and its offset."""
        domain = self._domain
        shape = [1 if per_row and dim in domain.columns else size for dim, size in enumerate(domain.shape)]
        offset = flat(domain.position(self._row, None if per_row else self._column), shape)
        return unflat(offset, node.shape), offset


def build_rows(memory: Memory, target: Node, language: str) -> RowBuilder:
    """Take the rows of the nearest reduction that fits. Without one, take the longest rows that need no division."""
    lead = _lead_of(target)
    for node in inlined(lead, memory):
        if (node.is_reduction or node.op == "cumsum") and lead.numel in (node.numel, node.args[0].numel):
            built = RowBuilder(memory, target, domain_of(node), language)
            # Its other operands may have put that reduction in memory meanwhile, which saves doing it again.
            return build_rows(memory, target, language) if any(map(memory.is_ready, built.reduced)) else built
    rank = len(lead.shape)
    domains = [Domain(lead.shape, tuple(range(first, rank)), reduces=False) for first in range(max(1, rank))]
    for domain in domains:
        if domain.width >= _SHORTEST_ROW[language]:
            built = RowBuilder(memory, target, domain, language)
            if all(offset.is_linear_in("column") for offsets in built.offsets.values() for offset in offsets):
                return built
    return RowBuilder(memory, target, domains[0], language)


def _lead_of(target: Node) -> Node:
    """What the kernel's threads are laid over."""
    return target.args[0] if target.op == "joined" else target
