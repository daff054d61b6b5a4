"""Chooses what to ask for next: repair a near miss, refine one of the best, or try another strategy."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal

from agent.store.runs import Attempt

# Algorithm and fusion come before tuning. prompts/directions.md.jinja words each.
_STRATEGIES = ("fuse", "algebra", "layout", "library")
_REFINEMENTS = ("bottleneck", "memory", "tiles")
_NEARNESS = ("incorrect", "crashed", "compile_error", "rejected", "timeout")
_MOST_REPAIRS = 2


@dataclass(frozen=True)
class Move:
    kind: Literal["repair", "refine", "explore"]
    direction: str
    parent: Attempt | None

    @property
    def label(self) -> str:
        return f"{self.kind}: {self.direction}"


def choose(attempts: list[Attempt], width: int) -> list[Move]:
    """Up to `width` moves, all different while there are enough. The least tried direction comes first."""
    judged = [attempt for attempt in attempts if attempt.verdict and not attempt.repeats]
    best = sorted((attempt for attempt in judged if attempt.time_ms), key=lambda attempt: attempt.time_ms or 0)[:2]
    tried = [(attempt.origin.approach, attempt.origin.parent) for attempt in attempts]

    def by_novelty(moves: list[Move]) -> list[Move]:
        return sorted(moves, key=lambda move: tried.count((move.label, move.parent.id if move.parent else None)))

    repairs = [Move("repair", "fault", attempt) for attempt in _near_misses(attempts, max(4, width))]
    refinements = by_novelty([Move("refine", direction, parent) for parent in best for direction in _REFINEMENTS])
    explorations = by_novelty([Move("explore", direction, None) for direction in _STRATEGIES])
    queues = [repairs, refinements, explorations]
    mixed = [queue[depth] for depth in range(max(map(len, queues))) for queue in queues if depth < len(queue)]
    if not repairs and best and any(attempt.origin.parent == best[0].id for attempt in attempts[-1:]):
        mixed.sort(key=lambda move: move is not explorations[0])  # refining it has just failed to improve on it
    return list(islice(cycle(mixed), width))


def _near_misses(attempts: list[Attempt], recent: int) -> list[Attempt]:
    """Recent failures with code that nobody has tried to repair, and that are not repairs of repairs of repairs."""
    by_id = {attempt.id: attempt for attempt in attempts}
    answered = {attempt.origin.parent for attempt in attempts}

    def repairs_behind(attempt: Attempt) -> int:
        parent = by_id.get(attempt.origin.parent or "")
        return 1 + repairs_behind(parent) if parent and not parent.time_ms else 0

    misses = [
        (_NEARNESS.index(attempt.verdict.status), -position, attempt)
        for position, attempt in enumerate(attempts[-recent:])
        if attempt.verdict and attempt.verdict.status in _NEARNESS and attempt.source_sha256 and not attempt.repeats
        if attempt.id not in answered and repairs_behind(attempt) < _MOST_REPAIRS and attempt.origin.author != "fuser"
    ]
    return [attempt for *_, attempt in sorted(misses, key=lambda miss: miss[:2])]
