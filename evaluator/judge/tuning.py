"""Chooses among a kernel's configurations by rough timings. It serves a candidate's TUNABLE and the fuser's tiles."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from evaluator.errors import Failure
from evaluator.text import normalise, shorten
from evaluator.verdict import TuningResult

_CALLS, _CALLS_TO_LOSE, _LOSING_FACTOR = 9, 3, 1.1
_ERROR_CHARACTERS = 300


def rough_median(time_one_call: Callable[[], float], to_beat: float = math.inf, calls: int = _CALLS) -> float:
    """The median of a few calls. What is clearly slower than `to_beat` will not be chosen, so it gets fewer."""
    times: list[float] = []
    while len(times) < calls:
        times.append(time_one_call())
        if len(times) == _CALLS_TO_LOSE and min(times) > _LOSING_FACTOR * to_beat:
            break
    return statistics.median(times)


class Tuner:
    """Tries one kernel's configurations, in turn or from several threads, and knows the time to beat."""

    def __init__(self) -> None:
        self._times = [math.inf]

    def to_beat(self) -> float:
        return min(self._times)

    def attempt(self, values: dict[str, Any], time_of: Callable[[dict[str, Any]], float | str]) -> TuningResult:
        """`time_of` gives a configuration's milliseconds, or why it failed."""
        try:
            outcome = time_of(values)
        except Failure as failure:
            outcome = f"{failure.status}: {failure.reason}"
        if isinstance(outcome, str):
            return TuningResult(values=values, error=shorten(normalise(outcome), _ERROR_CHARACTERS))
        self._times.append(outcome)
        return TuningResult(values=values, ms=outcome)


def fastest(results: list[TuningResult]) -> dict[str, Any]:
    """If no configuration works, the first, so that the verdict shows why."""
    return min(results, key=lambda result: result.ms or math.inf).values if results else {}
