"""Chooses the sizes in a problem's range at which a candidate is judged.

Kernels go wrong at the ends of a range and where a tile is partly filled. So the sizes are the lowest corner, the
highest, each axis's high end beside the others' low ends, and sizes just above, just below and at powers of two. Two
more are drawn for each candidate, so that none can be fitted to the list.

Each size has a load: its memory or its work, whichever is greater, as a share of what one size may take. A corner
that is too large keeps one axis at its high end and halves the others. The sizes between the ends stay small.
"""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from evaluator.facts import Cost
from evaluator.judge.cost import estimate
from evaluator.problem import Problem
from evaluator.settings import Settings
from evaluator.source.axes import Axes, Values

_INNER_LOAD = 0.25
_USUAL_TILES = (32, 16, 64)  # the axes take turns, so that no two of them are equal


@dataclass(frozen=True)
class FixedSizes:
    """The sizes that every candidate meets."""

    lowest: Values
    highest: list[Values]  # the corner or, where it is too large, one size for each axis
    ragged: Values  # one past a tile's edge on every axis
    others: list[Values]

    @property
    def all(self) -> list[Values]:
        return distinct([self.ragged, self.lowest, *self.others, *self.highest])

    @property
    def timed(self) -> list[Values]:
        return [self.lowest, self.ragged, self.highest[0]]


class SizeChooser:
    """Chooses sizes within `axes`. `load` is 1 for the largest size that is affordable."""

    def __init__(self, axes: Axes, load: Callable[[Values], float]) -> None:
        self._axes, self._load = axes, load
        self.lowest = {name: low for name, (low, _) in axes.items()}
        self.corner = {name: high for name, (_, high) in axes.items()}

    def fixed(self, is_tiny: Callable[[Values], bool]) -> FixedSizes:
        """`is_tiny` accepts a size that is small enough for memcheck."""
        tiles = {name: _USUAL_TILES[index % len(_USUAL_TILES)] for index, name in enumerate(self._axes)}
        others = [self._at_edges(self.corner, -1), self._at_edges({name: 4 * tile for name, tile in tiles.items()}, 0)]
        if self._load(self.corner) <= 1:
            highest = [self.corner]
            others += [self.lowest | {name: high} for name, high in self.corner.items()]
        else:
            highest = distinct(
                self._shrunk(self.corner, lambda size: self._load(size) <= 1, keep=name) for name in self._axes
            )
        ragged = self._at_edges(tiles, 1)
        return FixedSizes(self.lowest, highest, ragged, [*others, self._shrunk(ragged, is_tiny)])

    def drawn(self) -> list[Values]:
        """An odd size, and any size at all. Small values are as likely as large ones for the first."""
        draw = random.SystemRandom()
        odd = {
            name: self._within(name, int(math.exp(draw.uniform(math.log1p(low), math.log1p(high)))) | 1)
            for name, (low, high) in self._axes.items()
        }
        anywhere = {name: draw.randint(low, high) for name, (low, high) in self._axes.items()}
        return [self._shrunk(size, self._is_small) for size in (odd, anywhere)]

    def _at_edges(self, near: Values, offset: int) -> Values:
        size = {}
        for name, (low, high) in self._axes.items():
            edges = [2**power + offset for power in range(1, high.bit_length() + 1) if low <= 2**power + offset <= high]
            # A narrow range may hold no power of two. Its middle then gives an odd and an even size.
            middle = (low + high) // 2 | 1
            size[name] = min(edges, key=lambda edge: abs(edge - near[name]), default=middle + offset - 1)
        return self._shrunk({name: self._within(name, value) for name, value in size.items()}, self._is_small)

    def _shrunk(self, size: Values, fits: Callable[[Values], bool], keep: str | None = None) -> Values:
        size = dict(size)
        while not fits(size):
            # An odd value stays odd, so a size beside a power of two lands beside the next one down.
            halves = {name: self._within(name, value // 2 | value % 2) for name, value in size.items() if name != keep}
            if not (smaller := [name for name, half in halves.items() if half < size[name]]):
                break
            name = max(smaller, key=lambda name: size[name] / max(1, self.lowest[name]))
            size[name] = halves[name]
        return size

    def _is_small(self, size: Values) -> bool:
        return self._load(size) <= _INNER_LOAD

    def _within(self, name: str, value: int) -> int:
        return max(self.lowest[name], min(value, self.corner[name]))


def distinct(sizes: Iterable[Values]) -> list[Values]:
    return list({tuple(size.items()): size for size in sizes}.values())


def cost_model(problem: Problem, settings: Settings, stated: Values, stated_cost: Cost) -> Callable[[Values], Cost]:
    """The cost at any size, found without allocating anything."""

    @cache
    def cost_at(size: tuple[tuple[str, int], ...]) -> Cost:
        found = estimate(problem.with_overrides(dict(size)), settings)
        if not found.error:
            return found.cost
        # The model needs real values to run, so assume that its cost grows as its inputs do.
        if found.cost.input_bytes and stated_cost.input_bytes:
            return stated_cost.scaled(found.cost.input_bytes / stated_cost.input_bytes)
        return stated_cost.scaled(math.prod(value / max(1, stated[name]) for name, value in size))

    return lambda size: cost_at(tuple(size.items()))
