"""The search policy: which attempt to build on next, and what to ask for.

A turn takes its moves in rotation from these queues:

- port a kernel that won at other constants or on another GPU, while nothing of a model's wins here;
- repair a recent failure;
- widen the leader, if it falls back to PyTorch somewhere in the problem's range, or else refine it;
- refine a challenger: the best of another design, which gets a few tries although it is slower;
- explore a new design.

A design is an attempt without a parent, with all that descends from it. A refinement's direction comes from the
parent's measurements, and a direction that has been tried on that parent goes to the back.
"""

from dataclasses import dataclass
from itertools import cycle, islice, zip_longest
from typing import Literal

from agent.fuser.proposer import AUTHOR as FUSER
from agent.store.outcomes import overall_outcome
from agent.store.records import Origin
from agent.store.runs import Attempt, fastest
from evaluator import UsageError, Verdict

# Algorithm and fusion come before tuning. prompts/directions.md.jinja words each direction.
_STRATEGIES = ("fuse", "algebra", "layout", "library")
_NEARNESS = ("incorrect", "crashed", "compile_error", "rejected", "timeout")
_MOST_REPAIRS = 2
_CHALLENGER_WITHIN = 2.0  # times the leader's time
_CHALLENGER_TRIES = 2  # on its best attempt, so a design that keeps gaining stays alive
_MANY_KERNELS = 3
_HOT_SHARE = 0.2  # of a call's time, from which a kernel's spills matter
_HEAVY_SPILLS = 256  # bytes; the fastest kernels often spill a few registers, outside their inner loops


@dataclass(frozen=True)
class Move:
    """One request to a model."""

    kind: Literal["repair", "refine", "explore", "port", "widen", "tidy"]
    direction: str
    parent: Attempt | None

    @property
    def label(self) -> str:
        return f"{self.kind}: {self.direction}" if self.direction else self.kind

    def origin(self, author: str) -> Origin:
        return Origin(author=author, parent=self.parent.id if self.parent else None, approach=self.label)


def choose(
    attempts: list[Attempt], width: int, compute_bound: bool = False, portable: Attempt | None = None
) -> list[Move]:
    """`width` moves, all different while there are enough. `compute_bound` is the problem's, as it is written."""
    tried = [(attempt.origin.approach, attempt.origin.parent) for attempt in attempts]

    def tries(move: Move) -> int:
        return tried.count((move.label, move.parent.id if move.parent else None))

    def improvements(parent: Attempt | None) -> list[Move]:
        if parent is None or parent.verdict is None:
            return []
        widen = [Move("widen", "", parent)] if parent.verdict.fallbacks else []
        refine = [Move("refine", direction, parent) for direction in directions(parent.verdict, compute_bound)]
        return sorted(widen + refine, key=tries)

    parents = _worth_improving(attempts)
    leader = fastest(parents)
    ports = [Move("port", "", portable)] if portable and not _a_model_wins(parents) else []
    repairs = [Move("repair", "fault", attempt) for attempt in _near_misses(attempts, max(4, width))]
    leading, challenging = improvements(leader), improvements(_challenger(attempts, parents, leader))[:1]
    explorations = sorted((Move("explore", direction, None) for direction in _STRATEGIES), key=tries)

    has_stalled = leader is not None and attempts[-1].origin.parent == leader.id and attempts[-1].time_ms is not None
    rest = [challenging, explorations, leading] if has_stalled and width < 3 else [leading, challenging, explorations]
    queues = [[port for port in ports if not tries(port)], repairs, *rest]
    mixed = [move for row in zip_longest(*queues) for move in row if move]
    return list(islice(cycle(mixed), width))


def tidy(attempts: list[Attempt]) -> Move:
    if (winner := fastest(_distinct(attempts))) is None:
        raise UsageError("There is no verified kernel to tidy yet. Leave out --tidy.")
    return Move("tidy", "", winner)


def directions(verdict: Verdict, compute_bound: bool) -> list[str]:
    """Ways to refine a verified attempt, those that its measurements point to first."""
    total_ms = sum(kernel.ms for kernel in verdict.kernels)
    hot = [kernel for kernel in verdict.kernels if kernel.own and kernel.ms >= _HOT_SHARE * total_ms]
    signs = {
        "launches": "candidate" in verdict.launch_bound,
        "spills": any((kernel.stack_bytes or 0) >= _HEAVY_SPILLS for kernel in hot),
        "absorb": verdict.own_kernel_share is not None and verdict.own_kernel_share < 0.5,
        "memory": not compute_bound and len(verdict.kernels) >= _MANY_KERNELS,
    }
    general = ["bottleneck", "tiles", "memory"] if compute_bound else ["bottleneck", "memory", "tiles"]
    return list(dict.fromkeys([direction for direction, seen in signs.items() if seen] + general))


def loses(attempt: Attempt) -> bool:
    """Whether a baseline is faster by more than the noise."""
    return attempt.verdict is None or overall_outcome(attempt.verdict) == "loss"


def _a_model_wins(attempts: list[Attempt]) -> bool:
    return any(a.verdict and overall_outcome(a.verdict) == "win" and a.origin.author != FUSER for a in attempts)


def _distinct(attempts: list[Attempt]) -> list[Attempt]:
    """The verified ones, without repeats and without those whose tidied version has been stored."""
    tidied = {a.origin.parent for a in attempts if a.origin.approach == "tidy" and a.settled and a.settled.stored}
    return [attempt for attempt in attempts if attempt.time_ms and not attempt.repeats and attempt.id not in tidied]


def _worth_improving(attempts: list[Attempt]) -> list[Attempt]:
    """The fuser's source is long and has been tuned, so where it loses it is a worse start than none."""
    return [attempt for attempt in _distinct(attempts) if attempt.origin.author != FUSER or not loses(attempt)]


def _challenger(attempts: list[Attempt], parents: list[Attempt], leader: Attempt | None) -> Attempt | None:
    if leader is None or leader.time_ms is None:
        return None
    design_of: dict[str, str] = {}
    for attempt in attempts:
        design_of[attempt.id] = design_of.get(attempt.origin.parent or "", attempt.id)
    best_of: dict[str, Attempt] = {}
    for attempt in sorted(parents, key=lambda attempt: attempt.time_ms or 0):
        best_of.setdefault(design_of[attempt.id], attempt)
    children = [attempt.origin.parent for attempt in attempts]
    alive = [
        attempt
        for attempt in best_of.values()
        if attempt is not leader and attempt.origin.author != FUSER
        if (attempt.time_ms or 0) <= _CHALLENGER_WITHIN * leader.time_ms
        if children.count(attempt.id) < _CHALLENGER_TRIES
    ]
    return fastest(alive)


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
        if attempt.id not in answered and repairs_behind(attempt) < _MOST_REPAIRS and attempt.origin.author != FUSER
    ]
    return [attempt for *_, attempt in sorted(misses, key=lambda miss: miss[:2])]
