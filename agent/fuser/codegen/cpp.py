"""Prints row kernels in C++: OpenMP threads take rows, and the innermost loop is vectorised."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from agent.fuser.codegen.printer import Printer, shortest_fp32
from agent.fuser.codegen.render import render
from agent.fuser.ir.loops import Load, Loop, Reduce, Select, Statement, Store
from agent.fuser.ir.operators import REDUCTIONS
from agent.fuser.ir.schedule import RowKernel

_LANES = 256  # rows that are reduced together, where they lie side by side
_CHUNK = 16384  # columns for one task, where a row need not be kept whole


class CppPrinter(Printer):
    """A task is a chunk of a row, one whole row, or a group of rows that lie side by side."""

    language, divide = "cpp", "/"

    def __init__(self, kernel: RowKernel) -> None:
        super().__init__()
        self._kernel, self._side_by_side = kernel, kernel.lanes > 1

    def source(self) -> str:
        kernel, domain = self._kernel, self._kernel.domain
        self.print(kernel.body)
        # A task takes [first, last) of an extent: of a row's columns, or of the rows that lie side by side.
        if self._side_by_side:
            extent, step = kernel.lanes, _LANES
        else:
            extent, step = domain.width, domain.width if domain.reduces else _CHUNK
        return render("rows.cpp.jinja", kernel=kernel, lines=self.lines, extent=extent, step=step)

    def statement(self, statement: Statement) -> str:
        match statement:
            case Load(buffer, offset, conditions):
                element = f"{buffer.name}[{offset.code('/')}]"
                test = " && ".join(map(self.condition, conditions))
                return self.let(f"{test} ? {element} : 0" if test else element)
            case Select(bounds, value, otherwise):
                test = " && ".join(map(self.condition, bounds))
                return self.let(f"{test} ? {self.code(value)} : {self.code(otherwise)}")
            case Store(buffer, offset, value):
                self.emit(f"{buffer.name}[{offset.code('/')}] = {self.code(value)};")
                return ""
            case Loop(body, per_row):
                with self._over_lanes() if per_row else self._over_elements():
                    self.print(body)
                return ""
            case Reduce():
                return self._reduce(statement)
        return super().statement(statement)

    def number(self, value: float) -> str:
        value = shortest_fp32(value)
        return f"{value!r}f" if math.isfinite(value) else f"({str(value).replace('inf', 'INFINITY').upper()})"

    def assign(self, name: str, code: str) -> str:
        return f"const float {name} = {code};"

    def _reduce(self, statement: Reduce) -> str:
        reduction, name = REDUCTIONS[statement.op], self.fresh("total")
        adds, identity = reduction.combine == "add", self.number(reduction.identity)
        if not adds and not self._side_by_side:
            return self._extreme(statement, name, identity)
        kind = "double" if adds else "float"  # a long sum in one fp32 accumulator drifts
        if self._side_by_side:
            total, clause = f"{name}[lane - first]", ""
            self.emit(f"{kind} {name}[{_LANES}];", f"for ({kind}& each : {name}) each = {identity};")
        else:
            total, clause = name, f" reduction(+: {name})"
            self.emit(f"{kind} {name} = {identity};")
        with self._over_elements(clause):
            self.print(statement.body)
            self.emit(f"{total} = {self.apply(reduction.combine, total, self.code(statement.value))};")
        return f"float({total} * {1 / self._kernel.domain.width!r})" if reduction.averages else f"float({total})"

    def _extreme(self, statement: Reduce, name: str, identity: str) -> str:
        """OpenMP's own maximum and minimum drop NaNs, so those are gathered apart."""
        self.emit(f"float {name} = {identity}, {name}_nan = 0;")
        with self._over_elements(f" reduction({statement.op}: {name}) reduction(+: {name}_nan)"):
            self.print(statement.body)
            value = self.code(statement.value)
            self.emit(f"{name} = {value} {'>' if statement.op == 'max' else '<'} {name} ? {value} : {name};")
            self.emit(f"{name}_nan += {value} != {value} ? {value} : 0;")
        return f"float({name} + {name}_nan)"

    @contextmanager
    def _over_lanes(self) -> Iterator[None]:
        if not self._side_by_side:
            yield
            return
        self.emit("#pragma omp simd")
        with self.indented("for (int64_t lane = first; lane < last; ++lane) {", "}"):
            yield

    @contextmanager
    def _over_elements(self, clause: str = "") -> Iterator[None]:
        if self._side_by_side:
            header = f"for (int64_t column = 0; column < {self._kernel.domain.width}; ++column) {{"
            with self.indented(header, "}"), self._over_lanes():
                yield
        else:
            self.emit(f"#pragma omp simd{clause}")
            with self.indented("for (int64_t column = first; column < last; ++column) {", "}"):
                yield
