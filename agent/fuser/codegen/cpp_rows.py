"""Pointwise operators, pools and reductions in C++: threads take rows, and the innermost loop is vectorised."""

from collections.abc import Iterator
from contextlib import contextmanager

from agent.fuser.codegen.kernel import Buffer, Memory, summand
from agent.fuser.codegen.render import render
from agent.fuser.codegen.rows import Domain, RowsKernel
from agent.fuser.ir.graph import Node
from agent.fuser.ir.index import Index
from agent.fuser.ir.operators import REDUCTIONS

_LANES = 256  # rows that are reduced together, where they lie side by side
_CHUNK = 16384  # columns for one task, where a row need not be kept whole


class CppRows(RowsKernel):
    """A task is a chunk of a row, one whole row, or a group of rows that lie side by side."""

    language = "cpp"

    def __init__(self, memory: Memory, target: Node, domain: Domain) -> None:
        super().__init__(memory, target, domain)
        self._lanes = domain.lanes if domain.reduces else 1
        if self._lanes > 1:
            self.row = Index.of("row", domain.height // self._lanes) * self._lanes + Index.of("lane", self._lanes)
        self.rows = domain.height // self._lanes
        # The part of a row, or of a group of rows, that a task takes is [first, last).
        self.extent = self._lanes if self._lanes > 1 else domain.width
        self.step = _LANES if self._lanes > 1 else domain.width if domain.reduces else _CHUNK

    def source(self) -> str:
        return render("rows.cpp.jinja", kernel=self)

    def write(self) -> None:
        self.reduce_ahead(self.target)
        position, offset = self.at(self.target, self.per_row)
        with self._over_lanes() if self.per_row else self._over_elements():
            value = self.value(self.target, position)
            self.emit(f"{self.output(self.target, offset).name}[{offset.code('/')}] = {value};")

    def store_per_row(self, node: Node) -> Buffer:
        position, offset = self.at(node, per_row=True)
        with self._over_lanes():
            value = self.value(node, position)
            self.emit(f"{self.output(node, offset).name}[{offset.code('/')}] = {value};")
        return self.results[node]

    def reduce(self, node: Node) -> str:
        reduction, term, name = REDUCTIONS[node.op], summand(node), self.fresh("total")
        adds, identity = reduction.combine == "add", self.number(reduction.identity)
        kind = "double" if adds else "float"  # a long sum in one fp32 accumulator drifts
        total, clause = (
            (f"{name}[lane - first]", "")
            if self._lanes > 1
            else (name, f" reduction({'+' if adds else node.op}: {name})")
        )
        # OpenMP's own maximum and minimum drop NaNs, so those are gathered apart.
        gathers_nans = not adds and self._lanes == 1
        if self._lanes > 1:
            self.emit(f"{kind} {name}[{_LANES}];", f"for ({kind}& each : {name}) each = {identity};")
        else:
            self.emit(f"{kind} {name} = {identity}{f', {name}_nan = 0' * gathers_nans};")
        with self._over_elements(clause + f" reduction(+: {name}_nan)" * gathers_nans):
            value = self.value(term, self.at(term, per_row=False)[0])
            if gathers_nans:
                self.emit(f"{name} = {value} {'>' if node.op == 'max' else '<'} {name} ? {value} : {name};")
                self.emit(f"{name}_nan += {value} != {value} ? {value} : 0;")
            else:
                self.emit(f"{total} = {self.apply(reduction.combine, total, value)};")
        finish = f" * {1 / self.domain.width!r}" * reduction.averages + f" + {name}_nan" * gathers_nans
        return f"float({total}{finish})"

    @contextmanager
    def _over_lanes(self) -> Iterator[None]:
        if self._lanes == 1:
            yield
            return
        self.emit("#pragma omp simd")
        with self.block("for (int64_t lane = first; lane < last; ++lane)"):
            yield

    @contextmanager
    def _over_elements(self, clause: str = "") -> Iterator[None]:
        if self._lanes > 1:
            with self.block(f"for (int64_t column = 0; column < {self.domain.width}; ++column)"), self._over_lanes():
                yield
        else:
            self.emit(f"#pragma omp simd{clause}")
            with self.block("for (int64_t column = first; column < last; ++column)"):
                yield
