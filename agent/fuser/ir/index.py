"""Index arithmetic that simplifies itself, so that contiguous accesses look contiguous to the compiler."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Variable:
    name: str
    size: int


@dataclass(frozen=True)
class DivMod:
    """`base // divisor % size`. The remainder is left out where the base is too small to need it."""

    base: "Variable | Index"
    divisor: int
    size: int

    @property
    def wraps(self) -> bool:
        return self.divisor * self.size < _size(self.base)

    def code(self, divide: str) -> str:
        text = self.base.name if isinstance(self.base, Variable) else f"({self.base.code(divide)})"
        if self.divisor > 1:
            text += f" {divide} {self.divisor}"
        return f"{text} % {self.size}" if self.wraps else text


@dataclass(frozen=True)
class Index:
    """A sum of DivMod terms, each with a positive factor, and a constant."""

    terms: tuple[tuple[DivMod, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(name: str, size: int) -> "Index":
        return _normal([(DivMod(Variable(name, size), 1, size), 1)], 0)

    @property
    def high(self) -> int:
        return self.constant + sum((part.size - 1) * factor for part, factor in self.terms)

    @property
    def variables(self) -> set[str]:
        bases = [part.base for part, _ in self.terms]
        return {name for base in bases for name in ([base.name] if isinstance(base, Variable) else base.variables)}

    def is_linear_in(self, name: str) -> bool:
        plain = (d for d, _ in self.terms if name in Index(((d, 1),)).variables)
        return all(isinstance(d.base, Variable) and d.divisor == 1 and not d.wraps for d in plain)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return _normal([*self.terms, *other.terms], self.constant + other.constant)

    def __mul__(self, factor: int) -> "Index":
        return _normal([(part, own * factor) for part, own in self.terms], self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        """For values that are not negative."""
        above, below = [], []
        for part, factor in self.terms:
            step = divisor // factor
            if factor % divisor == 0:
                above.append((part, factor // divisor))
            elif divisor % factor == 0 and part.size > step and (part.size % step == 0 or not part.wraps):
                above.append((DivMod(part.base, part.divisor * step, math.ceil(part.size / step)), 1))
                below.append((DivMod(part.base, part.divisor, step), factor))
            else:
                below.append((part, factor))
        remainder = _normal(below, self.constant % divisor)
        if remainder.high < divisor:
            return _normal(above, self.constant // divisor), remainder
        return _normal([(DivMod(self, divisor, self.high // divisor + 1), 1)], 0), _normal(
            [(DivMod(self, 1, divisor), 1)], 0
        )

    def code(self, divide: str = "//") -> str:
        parts = [part.code(divide) + (f" * {factor}" if factor != 1 else "") for part, factor in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


Position = tuple[Index, ...]


def flat(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """The offset of a position in a contiguous tensor."""
    return sum((index * math.prod(shape[dim + 1 :]) for dim, index in enumerate(position)), Index())


def unflat(offset: Index, shape: Sequence[int]) -> Position:
    position: list[Index] = []
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            position.append(Index())
        elif math.prod(shape[:dim]) == 1:
            position.append(offset)
        else:
            offset, part = divmod(offset, shape[dim])
            position.append(part)
    return tuple(reversed(position))


def broadcast(position: Position, shape: Sequence[int]) -> Position:
    """The position in an operand that is broadcast."""
    aligned = position[len(position) - len(shape) :]
    return tuple(Index() if size == 1 else index for index, size in zip(aligned, shape, strict=True))


def _size(base: Variable | Index) -> int:
    return base.size if isinstance(base, Variable) else base.high + 1


def _normal(terms: Iterable[tuple[DivMod, int]], constant: int) -> Index:
    factors: dict[DivMod, int] = {}
    for part, factor in terms:
        if part.size > 1 and factor:
            factors[part] = factors.get(part, 0) + factor
    for low, factor in factors.items():
        others = [term for term in factors.items() if term[0] != low]
        if isinstance(low.base, Index) and low.divisor == 1 and not low.wraps:
            return _normal(others, constant) + low.base * factor
        for high, its_factor in others:  # i // n * n + i % n is i again
            if high.base == low.base and high.divisor == low.divisor * low.size and its_factor == factor * low.size:
                size = min(low.size * high.size, math.ceil(_size(low.base) / low.divisor))
                rest = [term for term in others if term[0] != high]
                return _normal([*rest, (DivMod(low.base, low.divisor, size), factor)], constant)
    return Index(tuple(sorted(factors.items(), key=lambda term: (-term[1], term[0].code("//")))), constant)
