"""When to stop."""

import time

from agent.options import Options
from agent.proposers.base import Usage
from agent.store.runs import Run, fastest

_PROGRESS = 0.98  # a turn that gains less than 2% has gained nothing


class Budget:
    """Time, tokens and cost, shared by all the problems of one command."""

    def __init__(self, options: Options) -> None:
        self._options, self._start = options, time.monotonic()
        self._runs: list[Run] = []

    def charge(self, run: Run) -> None:
        self._runs.append(run)

    def exhausted(self) -> str | None:
        options, usage = self._options, sum((run.usage for run in self._runs), Usage())
        if options.max_minutes and time.monotonic() - self._start >= 60 * options.max_minutes:
            return f"the limit of {options.max_minutes:g} minutes is reached"
        if options.max_tokens and usage.tokens >= options.max_tokens:
            return f"the limit of {options.max_tokens:,} tokens is reached"
        if options.max_cost and usage.cost is None and usage.tokens:
            return "the provider reports no cost, so --max-cost needs --input-price and --output-price"
        if options.max_cost and (usage.cost or 0) >= options.max_cost:
            return f"the cost limit of {options.max_cost:g} is reached"
        return None


def no_more_to_gain(run: Run, turns_done: int, floor_ms: float, options: Options) -> str | None:
    best = fastest(run.attempts)
    if best is None or best.time_ms is None:
        return None
    # Algebra can take a kernel below a floor that counts FLOPs as written, and then that floor says nothing.
    if 0.9 * floor_ms <= best.time_ms <= options.near_floor * floor_ms:
        return f"the best kernel is within {options.near_floor:g} times the floor"
    earlier = fastest([attempt for attempt in run.attempts if attempt.turn <= turns_done - options.plateau])
    if earlier and earlier.time_ms and best.time_ms > _PROGRESS * earlier.time_ms:
        return f"{options.plateau} turns brought no gain"
    return None
