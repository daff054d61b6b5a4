"""Lays attempts out as a tree, one row each, under the attempt that each was asked to improve or repair."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from agent.report.contests import Candidate

_DEEPEST = 8  # a long line of descent must not push its rows out of sight


@dataclass(frozen=True)
class Row:
    attempt: Candidate
    rails: tuple[bool, ...]  # for each level of indentation: whether a sibling follows further down


def rows(attempts: list[Candidate]) -> Iterator[Row]:
    children = defaultdict(list)
    for attempt in attempts:
        children[attempt.parent].append(attempt)
    seen = set()
    for root in (*children[None], *attempts):  # only damage, a circle of parents, leaves any for the second part
        waiting = [Row(root, ())]
        while waiting:
            row = waiting.pop()
            if row.attempt not in seen:
                seen.add(row.attempt)
                yield row
                for later, child in enumerate(reversed(children[row.attempt])):
                    waiting.append(Row(child, (*row.rails[: _DEEPEST - 1], later > 0)))
