"""When to stop."""

import copy
import time

from agent.options import Options
from agent.search.prompts import tokens_in
from agent.store.runs import Attempt, Run, fastest
from evaluator.facts import Description

_PROGRESS = 0.98  # a turn that gains less than 2% has gained nothing


class Budget:
    """Time, tokens and cost, shared by all the problems of one command, and by their threads."""

    def __init__(self, options: Options, seconds_spent: float = 0) -> None:
        self._options, self._start = options, time.monotonic() - seconds_spent
        self._runs: dict[str, Run] = {}
        self._estimates: dict[str, int] = {}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def out_of_time(self) -> bool:
        return self._options.max_minutes is not None and self.seconds >= 60 * self._options.max_minutes

    def portion(self, share: float) -> "Budget":
        """The same budget, with only this share of the time that is left."""
        twin = copy.copy(self)
        if self._options.max_minutes is not None and share < 1:
            twin._start -= (1 - share) * max(0, 60 * self._options.max_minutes - self.seconds)
        return twin

    def charge(self, run: Run) -> None:
        """Count what the run has spent and will spend, once however often it is charged."""
        self._runs[run.id] = run

    def exhausted(self) -> str | None:
        return next(iter(self.limits_reached()), None)

    def limits_reached(self) -> list[str]:
        options, reasons = self._options, []
        replies = [attempt for run in list(self._runs.values()) for attempt in run.attempts if attempt.turn]
        costs = [attempt.origin.usage.cost for attempt in replies]
        if self.out_of_time:
            reasons.append(f"the limit of {options.max_minutes:g} minutes is reached")
        if options.max_tokens and sum(map(self._tokens, replies)) >= options.max_tokens:
            reasons.append(f"the limit of {options.max_tokens:,} tokens is reached")
        if options.max_cost and costs and all(cost is None for cost in costs):
            reasons.append("the cost is unknown: --max-cost needs --input-price, --output-price and a count of tokens")
        if options.max_cost and sum(cost or 0 for cost in costs) >= options.max_cost:
            reasons.append(f"the cost limit of {options.max_cost:g} is reached")
        return reasons

    def _tokens(self, attempt: Attempt) -> int:
        """Estimated where none were reported, so that the limit holds for commands too."""
        if reported := attempt.origin.usage.tokens:
            return reported
        if attempt.id not in self._estimates:
            texts = (attempt.read(file.name) for file in attempt.folder.glob("*.md"))
            self._estimates[attempt.id] = sum(map(tokens_in, texts))
        return self._estimates[attempt.id]


def least_time_ms(description: Description) -> float:
    """The memory's floor without the weights' share: a kernel may read something smaller that it derives from them."""
    cost = description.cost
    moved = cost.read_bytes + cost.output_bytes
    return description.floor_ms * max(0, 1 - cost.weight_bytes / moved) if moved else 0


def no_more_to_gain(run: Run, turns_done: int, floor_ms: float, options: Options) -> str | None:
    best = fastest(run.attempts)
    if best is None or best.time_ms is None:
        return None
    # A floor that a kernel has passed is no bound. A kernel that falls back at some sizes is still to be widened.
    is_complete = not (best.verdict and best.verdict.fallbacks)
    if is_complete and 0.9 * floor_ms <= best.time_ms <= options.near_floor * floor_ms:
        return f"the best kernel is within {options.near_floor:g} times the floor"
    earlier = fastest([attempt for attempt in run.attempts if attempt.turn <= turns_done - options.plateau])
    if earlier and earlier.time_ms and best.time_ms > _PROGRESS * earlier.time_ms:
        return f"{options.plateau} turns brought no gain"
    return None
