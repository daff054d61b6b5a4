"""The clock of one `optimize`, and its lines of progress."""

import math
import time
from collections.abc import Callable


class Progress:
    """Each line begins with the time that has passed and, once it is known, the time that is left."""

    def __init__(self, write: Callable[[str], None], max_minutes: float | None) -> None:
        self._write, self._start = write, time.monotonic()
        self._limit = math.inf if max_minutes is None else 60 * max_minutes
        self._expected_end = math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        """Until the limit. Infinite without one."""
        return max(0, self._limit - self.seconds)

    def expect(self, seconds_more: float) -> None:
        self._expected_end = self.seconds + seconds_more

    def say(self, text: str) -> None:
        expected = self._expected_end - self.seconds
        if 0 < expected < self.seconds_left:
            left = f", about {_clock(expected)} left"
        else:
            left = f", at most {_clock(self.seconds_left)} left" if 0 < self.seconds_left < math.inf else ""
        self._write(f"[{_clock(self.seconds)}{left}] {text}")


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
