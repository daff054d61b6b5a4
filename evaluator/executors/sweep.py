"""Chooses among a candidate's tunable constants. All combinations build side by side, and are timed as they finish."""

from collections.abc import Callable
from typing import Any

from evaluator.judge.tuning import Tuner
from evaluator.process.background import in_background
from evaluator.source import tunables
from evaluator.verdict import TuningResult

# Given a source and a function for the best time so far: the source's time, or why it failed.
RoughTime = Callable[[str, Callable[[], float]], float | str]


def sweep(source: str, rough_time: RoughTime) -> list[TuningResult]:
    """A result for each combination, in the order of the declaration."""
    tuner = Tuner()

    def time_of(values: dict[str, Any]) -> float | str:
        return rough_time(tunables.fixed(source, values), tuner.to_beat)

    begun = [in_background(tuner.attempt, values, time_of) for values in tunables.choices(source)]
    return [future.result() for future in begun]
