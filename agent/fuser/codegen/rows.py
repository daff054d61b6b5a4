"""Kernels that see their work as rows and columns. Any reductions run along the columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from agent.fuser.codegen.kernel import Buffer, Kernel, Memory, inlined, stem_of, summand
from agent.fuser.ir.graph import Node, Shape
from agent.fuser.ir.index import Index, Position, flat, unflat


@dataclass(frozen=True)
class Domain:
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


class RowsKernel(Kernel):
    def __init__(self, memory: Memory, target: Node, domain: Domain) -> None:
        super().__init__(memory)
        self.target, self.lead, self.domain = target, lead_of(target), domain
        self.row, self.column = Index.of("row", domain.height), Index.of("column", domain.width)
        self.per_row = domain.reduces and self.lead.numel < math.prod(domain.shape)

    @staticmethod
    def can_scan(domain: Domain) -> bool:
        return False

    def write(self) -> None:
        raise NotImplementedError

    def owns(self, node: Node) -> bool:
        if not self.domain.reduces or not (node.is_reduction or (node.op == "cumsum" and self.can_scan(self.domain))):
            return False
        return domain_of(node) == self.domain

    def may_overwrite(self, read: Buffer, written: Buffer) -> bool:
        in_step = self.reads[read] == {self.writes[written]} and self.lead is self.target
        return in_step and written is self.results[self.target] and not self.per_row

    def at(self, node: Node, per_row: bool) -> tuple[Position, Index]:
        """This thread's position in a node that has one value per row, or one per element, and its offset."""
        shape = [1 if per_row and dim in self.domain.columns else size for dim, size in enumerate(self.domain.shape)]
        offset = flat(self.domain.position(self.row, None if per_row else self.column), shape)
        return unflat(offset, node.shape), offset

    def own_value(self, node: Node, position: Position) -> str | None:
        in_own_row = node in self.reduced and flat(position, node.shape) == self.at(node, per_row=True)[1]
        return self.reduced[node] if in_own_row else None

    def reduce_ahead(self, node: Node) -> None:
        """Do the reductions that a node needs first, since one loop over the columns cannot start another."""
        for found in inlined(node, self.memory):
            if self.owns(found) and found not in self.reduced:
                self.reduce_ahead(summand(found))
                if found.is_reduction:
                    self.reduced[found] = self.reduce(found)
                    self.operators[found.op] = None

    def reduce(self, node: Node) -> str:
        raise NotImplementedError

    def output(self, node: Node, offset: Index) -> Buffer:
        buffer = self.results[node] = self.memory.allocate(stem_of(node), node.shape, node.dtype)
        self.writes[buffer] = offset
        return buffer


def lead_of(target: Node) -> Node:
    """What the kernel's threads are laid over."""
    return target.args[0] if target.op == "joined" else target


def domain_of(reduction: Node) -> Domain:
    return Domain(reduction.args[0].shape, reduction.detail, reduces=True)


K = TypeVar("K", bound=RowsKernel)


def write_rows(kind: Callable[[Memory, Node, Domain], K], memory: Memory, target: Node, shortest_row: int) -> K:
    """Take the rows of the nearest reduction that fits. Without one, take the longest rows that need no division."""

    def written(domain: Domain) -> K:
        kernel = kind(memory, target, domain)
        kernel.write()
        return kernel

    lead = lead_of(target)
    for node in inlined(lead, memory):
        if (node.is_reduction or node.op == "cumsum") and lead.numel in (node.numel, node.args[0].numel):
            kernel = written(domain_of(node))
            # Its other operands may have put that reduction in memory meanwhile, which saves doing it again.
            return (
                write_rows(kind, memory, target, shortest_row) if any(map(memory.is_ready, kernel.reduced)) else kernel
            )
    rank = len(lead.shape)
    domains = [Domain(lead.shape, tuple(range(first, rank)), reduces=False) for first in range(max(1, rank))]
    for domain in domains:
        if domain.width >= shortest_row:
            kernel = written(domain)
            if all(offset.is_linear_in("column") for offsets in kernel.reads.values() for offset in offsets):
                return kernel
    return written(domains[0])
