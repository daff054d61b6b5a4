"""The canonical form of a computation, in which equal functions of equal tensors are the same object.

A `Term` is one operator in index notation: a nest of loops, and for each operand the loops that run over its
dimensions. A tensor is a `Value`: a term, and which of the term's dimensions make up each of the tensor's. So a
permute, a squeeze or a reshape that merges dimensions makes no new term, and neither does a copy in another layout.
Dimensions of size 1 do not exist in terms.

Terms are interned. Commutative operands are sorted by age and loops are numbered as they first appear, so the same
function gives the same key however it was spelled. Symbolic sizes and numbers are keyed by their present values. When
that finds an existing term, comparing them makes torch.compile guard on their being equal.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Size = Any  # an int or a SymInt
Labels = Sequence[Hashable]  # one for each of a tensor's dimensions; equal labels share a loop, as in einsum

COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "matmul", "eq", "ne", "bitwise_and", "bitwise_or"})
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NoCanonicalForm(Exception):
    """The operator has to stay as it was written."""


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    age: int
    op: str
    sizes: tuple[Size, ...]
    dtype: torch.dtype  # for floats, the widest type that went into it: widening casts are left out
    attributes: tuple[Any, ...] = ()
    operands: tuple["Term", ...] = ()
    reduced: tuple[tuple[bool, ...], ...] = ()  # for each operand, the dimensions that the result lacks


@dataclass(frozen=True)
class Value:
    term: Term
    dims: tuple[tuple[int, ...], ...]
    unexpanded: Any = field(default=None, compare=False)  # the Value that pointwise operators broadcast instead

    @property
    def shape(self) -> list[Size]:
        return [math.prod(self.factors(dim)) for dim in range(len(self.dims))]

    def factors(self, dim: int) -> list[Size]:
        return [self.term.sizes[part] for part in self.dims[dim]]

    def permuted(self, order: Sequence[int]) -> "Value":
        return Value(self.term, tuple(self.dims[dim] for dim in order))


def hint(value: Any) -> Any:
    """What a symbolic size or number is in the present call."""
    if not isinstance(value, _SYMBOLIC):
        return value
    if value.node.hint is None:
        raise NoCanonicalForm
    return value.node.hint


def is_unit(size: Size) -> bool:
    return hint(size) == 1 and bool(size == 1)


def terms_under(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """Operands first. Terms at which it stops are left out."""
    found, pending = set(), list(roots)
    while pending:
        if (term := pending.pop()) not in found and not stop(term):
            found.add(term)
            pending += term.operands
    return sorted(found, key=lambda term: term.age)


def _key_of(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_key_of, value))
    value = hint(value)
    return f"{value:.7g}" if isinstance(value, float) else str(value)  # 1 / math.sqrt(n) and n ** -0.5 are one number


def _guard_equal(ours: Any, theirs: Any) -> None:
    if isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            _guard_equal(*pair)
    elif isinstance(ours, torch.SymFloat) or isinstance(theirs, torch.SymFloat):
        float(ours), float(theirs)
    elif isinstance(ours, _SYMBOLIC) or isinstance(theirs, _SYMBOLIC):
        bool(ours == theirs)


class Terms:
    """Makes and interns the terms of one graph."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}
        self._ages = itertools.count()

    def leaf(self, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        """A tensor that equals no other."""
        sizes = [size for size in shape if not is_unit(size)]
        numbers = itertools.count()
        term = Term(next(self._ages), "leaf", tuple(sizes), dtype)
        return Value(term, tuple(() if is_unit(size) else (next(numbers),) for size in shape))

    def make(
        self,
        op: str,
        operands: Sequence[tuple[Value, Labels]],
        result: Labels,
        dtype: torch.dtype,
        attributes: Sequence[Any] = (),
        new: Mapping[Any, Size] | None = None,
        pinned: Labels = (),
    ) -> Value:
        """`new` has the sizes of result labels that no operand has. `pinned` labels have a meaning of their own to
        the operator, such as a convolution's height, and so can't trade places."""
        operands = self._factored_alike(operands)
        if op in COMMUTATIVE:
            operands.sort(key=lambda operand: operand[0].term.age)
        loops: dict[tuple[Hashable, int], Size] = {}  # by a label and one of its factors
        indices = []
        for value, labels in operands:
            places = {part: (labels[dim], n) for dim, parts in enumerate(value.dims) for n, part in enumerate(parts)}
            indices.append([places[part] for part in range(len(places))])
            loops |= dict(zip(indices[-1], value.term.sizes, strict=True))
        loops |= {(label, 0): size for label, size in (new or {}).items() if not is_unit(size)}
        number = {place: n for n, place in enumerate(loops)}
        kept = [place for place in loops if place[0] in result]

        def places_of(label: Hashable) -> list[tuple[Hashable, int]]:
            return sorted((place for place in loops if place[0] == label), key=lambda place: place[1])

        numbered = [[number[place] for place in each] for each in (*indices, kept, *map(places_of, pinned))]
        reduced = tuple(tuple(place not in kept for place in index) for index in indices)
        sizes, sources = tuple(loops[place] for place in kept), tuple(value.term for value, _ in operands)
        term = self._intern(Term(next(self._ages), op, sizes, dtype, tuple(attributes), sources, reduced), numbered)
        return Value(term, tuple(tuple(map(kept.index, places_of(label))) for label in result))

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        """Regroups the term's dimensions, and splits those that lie across a boundary."""
        pending = [(part, value.term.sizes[part]) for parts in value.dims for part in parts]
        factors: list[list[Size]] = [[] for _ in value.term.sizes]
        groups = []
        for size in shape:
            group, wanted = [], size
            while hint(wanted) != 1:
                part, left = pending.pop(0)
                taken = left if hint(wanted) >= hint(left) else wanted
                if not hint(taken) or hint(wanted) % hint(taken) or hint(left) % hint(taken):
                    raise NoCanonicalForm
                if hint(taken) != hint(left):
                    pending.insert(0, (part, left // taken))
                group.append((part, len(factors[part])))
                factors[part].append(taken)
                wanted = wanted // taken
            _guard_equal(size, math.prod(factors[part][n] for part, n in group))
            groups.append(group)
        starts = [0, *itertools.accumulate(map(len, factors))]
        dims = tuple(tuple(starts[part] + n for part, n in group) for group in groups)
        return Value(self._split(value.term, [size for each in factors for size in each]), dims)

    def _split(self, term: Term, sizes: list[Size]) -> Term:
        if len(sizes) == len(term.sizes):
            return term
        whole = term.operands[0] if term.op == "split" else term
        return self._intern(Term(next(self._ages), "split", tuple(sizes), term.dtype, (), (whole,)), [])

    def _factored_alike(self, operands: Sequence[tuple[Value, Labels]]) -> list[tuple[Value, Labels]]:
        """Where one operand has a dimension as several merged ones, it is split likewise in the others."""
        finest: dict[Hashable, list[Size]] = {}
        for value, labels in operands:
            for dim, label in enumerate(labels):
                finest[label] = max(finest.get(label, []), value.factors(dim), key=len)
        alike = []
        for value, labels in operands:
            wanted = [finest[label] if parts else [] for label, parts in zip(labels, value.dims, strict=True)]
            if _key_of(wanted) != _key_of([value.factors(dim) for dim in range(len(labels))]):
                flat = self.reshape(value, [size for sizes in wanted for size in sizes])
                if any(len(parts) != 1 for parts in flat.dims):
                    raise NoCanonicalForm
                parts = iter(flat.dims)
                value = Value(flat.term, tuple(tuple(next(parts)[0] for _ in sizes) for sizes in wanted))
            alike.append((value, labels))
        return alike

    def _intern(self, term: Term, loops: list[list[int]]) -> Term:
        details = term.attributes, term.sizes
        known = self._known.setdefault((term.op, term.operands, term.dtype, _key_of([details, loops])), term)
        if known is not term:
            _guard_equal((known.attributes, known.sizes), details)
        return known
