"""When to stop."""

import time

from agent.options import Options
from agent.prompting import tokens_in
from agent.store.runs import Attempt, Run, fastest

_PROGRESS = 0.98  # a turn that gains less than 2% has gained nothing


class Budget:
    """Time, tokens and cost, shared by all the problems of one command."""

    def __init__(self, options: Options) -> None:
        self._options, self._start = options, time.monotonic()
        self._runs: list[Run] = []

    def charge(self, run: Run) -> None:
        self._runs.append(run)

    def exhausted(self) -> str | None:
        options = self._options
        replies = [attempt for run in self._runs for attempt in run.attempts if attempt.turn]
        costs = [attempt.origin.usage.cost for attempt in replies]
        if options.max_minutes and time.monotonic() - self._start >= 60 * options.max_minutes:
            return f"the limit of {options.max_minutes:g} minutes is reached"
        if options.max_tokens and sum(map(_tokens, replies)) >= options.max_tokens:
            return f"the limit of {options.max_tokens:,} tokens is reached"
        if options.max_cost and costs and all(cost is None for cost in costs):
            return "the cost is unknown: --max-cost needs --input-price, --output-price and a count of tokens"
        if options.max_cost and sum(cost or 0 for cost in costs) >= options.max_cost:
            return f"the cost limit of {options.max_cost:g} is reached"
        return None


def _tokens(attempt: Attempt) -> int:
    """Estimated where none were reported, so that the limit holds for commands too."""
    return attempt.origin.usage.tokens or sum(
        tokens_in(attempt.read(file.name)) for file in attempt.folder.glob("*.md")
    )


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
