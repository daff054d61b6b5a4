"""What the Triton and C++ printers share: the statements of a body in order, each value under a name."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from agent.fuser.ir.loops import Apply, Condition, Mask, Statement, Value
from agent.fuser.ir.operators import POINTWISE


class Printer:
    """Prints one kernel."""

    language: str
    divide: str  # the operator of integer division

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Statement, str] = {}
        self._indent = 0
        self._numbers = itertools.count()

    def print(self, body: list[Statement]) -> None:
        for statement in body:
            self._names[statement] = self.statement(statement)

    def statement(self, statement: Statement) -> str:
        """Emits the statement's lines, and returns the code for its value."""
        if isinstance(statement, Apply):
            return self.let(self.apply(statement.op, *map(self.code, statement.operands)))
        raise TypeError(f"{type(self).__name__} cannot print {type(statement).__name__}")

    def code(self, value: Value) -> str:
        return self._names[value] if isinstance(value, Statement) else self.number(value)

    def number(self, value: float) -> str:
        raise NotImplementedError

    def assign(self, name: str, code: str) -> str:
        raise NotImplementedError

    def apply(self, op: str, *operands: str) -> str:
        return getattr(POINTWISE[op], self.language).format(*operands)

    def condition(self, condition: Condition) -> str:
        if isinstance(condition, Mask):
            return condition.name
        index = condition.index.code(self.divide)
        return f"{index} >= 0" if condition.size is None else f"{index} < {condition.size}"

    def let(self, code: str) -> str:
        if re.fullmatch(r"[\w.]+", code):
            return code
        name = self.fresh("v")
        self.emit(self.assign(name, code))
        return name

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def emit(self, *lines: str) -> None:
        self.lines += ["    " * self._indent + line for line in lines]

    @contextmanager
    def indented(self, header: str, *footer: str) -> Iterator[None]:
        self.emit(header)
        self._indent += 1
        yield
        self._indent -= 1
        self.emit(*footer)


def shortest_fp32(value: float) -> float:
    """The number with the fewest digits that is the same in fp32."""
    rounded = torch.tensor(value, dtype=torch.float32)
    shorter = (float(f"{float(rounded):.{digits}g}") for digits in range(6, 10))
    return next((number for number in shorter if torch.tensor(number, dtype=torch.float32) == rounded), float(rounded))
