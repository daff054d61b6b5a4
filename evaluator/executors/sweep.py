"""Chooses among a candidate's tunable constants. All combinations build side by side, and are timed as they finish."""

import math
from collections.abc import Callable
from typing import Any

from evaluator.errors import Failure
from evaluator.process.background import in_background
from evaluator.source import tunables
from evaluator.text import normalise, shorten
from evaluator.verdict import TuningResult

_ERROR_CHARACTERS = 300

# Given a source and a function for the best time so far: the source's time, or why it failed.
RoughTime = Callable[[str, Callable[[], float]], float | str]


def sweep(source: str, rough_time: RoughTime) -> list[TuningResult]:
    """A result for each combination, in the order of the declaration."""
    times = [math.inf]

    def attempt(values: dict[str, Any]) -> TuningResult:
        try:
            outcome = rough_time(tunables.fixed(source, values), lambda: min(times))
        except Failure as failure:
            outcome = f"{failure.status}: {failure.reason}"
        if isinstance(outcome, str):
            return TuningResult(values=values, error=shorten(normalise(outcome), _ERROR_CHARACTERS))
        times.append(outcome)
        return TuningResult(values=values, ms=outcome)

    begun = [in_background(attempt, values) for values in tunables.choices(source)]
    return [future.result() for future in begun]


def fastest(results: list[TuningResult]) -> dict[str, Any]:
    """If no combination works, the first, so that the verdict shows why."""
    return min(results, key=lambda result: result.ms or math.inf).values if results else {}
