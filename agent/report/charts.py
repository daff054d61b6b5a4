"""The geometry of the charts, in percentages, so that they fit any width and their text keeps its size."""

import math
from dataclasses import dataclass

from agent.report.contests import Candidate, ContestResults
from agent.report.formatting import baseline_name


@dataclass(frozen=True)
class Bar:
    kind: str  # its colour
    label: str
    ms: float
    launch_bound: bool = False


def bars(ours: list[Candidate]) -> list[Bar]:
    """The baselines and the floor are those measured with the first candidate."""
    verdicts = [candidate.verdict for candidate in ours if candidate.verdict]
    first, record = verdicts[0], ours[0].record
    baselines = [
        Bar("eager" if name == "eager" else "compile", baseline_name(name), t.median_ms, name in first.launch_bound)
        for name, t in first.baselines.items()
    ]
    own = [Bar("ours", f"ours, {v.backend}", v.time_ms or 0, "candidate" in v.launch_bound) for v in verdicts]
    floor = [Bar("floor", "floor", record.floor_ms)] if record and 0 < record.floor_ms < math.inf else []
    return [*baselines, *reversed(own), *floor]


def row_bars(candidate: Candidate) -> list[Bar]:
    """The bars of a leaderboard's row, which has room for one of each colour."""
    return [bar for bar in bars([candidate]) if bar.label != baseline_name("max-autotune")]


def percent(part: float, whole: float) -> float:
    return round(min(100 * part / whole, 100), 2) if 0 < whole < math.inf and part > 0 else 0


class Progress:
    """Time, on a logarithmic scale, against the number of attempts. It needs one that is verified."""

    def __init__(self, results: ContestResults) -> None:
        self._attempts = results.attempts
        self.levels = [bar for bar in row_bars(results.ranked[0]) if bar.kind != "ours"]
        times = [*(a.time_ms for a in self._attempts if a.time_ms), *(level.ms for level in self.levels)]
        low, high = math.log10(min(times)), math.log10(max(times))
        margin = max(0.08 * (high - low), 0.05)
        self._low, self._high = low - margin, high + margin

    def x(self, number: int) -> float:
        return percent(number - 0.5, len(self._attempts))

    def y(self, ms: float) -> float:
        return percent(self._high - math.log10(ms), self._high - self._low)

    @property
    def improvements(self) -> list[Candidate]:
        """Each attempt that was the fastest so far."""
        found, best = [], math.inf
        for attempt in self._attempts:
            if attempt.time_ms and attempt.time_ms < best:
                found.append(attempt)
                best = attempt.time_ms
        return found

    @property
    def path(self) -> str:
        """The best time so far, as steps."""
        (x, y), *rest = ((self.x(attempt.number), self.y(attempt.time_ms or 0)) for attempt in self.improvements)
        return f"M{x} {y}{''.join(f'H{x}V{y}' for x, y in rest)}H100"

    @property
    def time_ticks(self) -> list[float]:
        """The finest round values that leave room for their labels."""
        decades = range(math.floor(self._low), math.ceil(self._high))
        for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5), (1,)):
            values = (float(f"{step}e{decade}") for decade in decades for step in steps)
            ticks = [value for value in values if value and 0 < self.y(value) < 100]
            if len(ticks) <= 7:
                break
        return ticks[:: len(ticks) // 8 + 1]

    @property
    def attempt_ticks(self) -> range:
        count = len(self._attempts)
        step = next(step for power in range(10) for unit in (1, 2, 5) if count <= 7 * (step := unit * 10**power))
        return range(step, count + 1, step)
