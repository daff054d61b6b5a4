"""Schedules concurrent evaluations on one machine: builds on its cores, and judging on its devices."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from evaluator.errors import MachineError
from evaluator.limits import GIB
from evaluator.process import host
from evaluator.process.worker import Worker

_BUILD_MEMORY = 4 * GIB  # what nvcc needs for a source with torch's headers
_CORES_FOR_A_JUDGE = 2  # a runner that waits for a core launches slowly


@dataclass
class Lane:
    """A device, with the judge of the last problem that was worked on there."""

    device: str
    judge: Worker | None = None
    case: Any = None
    busy: bool = False

    def dismiss(self) -> None:
        if self.judge is not None:
            self.judge.close()
        self.judge = self.case = None


class Scheduler:
    """On a CPU, building would disturb a timing, so there the two take turns."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._lanes: dict[tuple[str, int], Lane] = {}
        self._building = 0
        self._closed = False
        self._memory = host.available_memory()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for lane in self._lanes.values():
                if not lane.busy:
                    lane.dismiss()

    def check_open(self) -> None:
        if self._closed:
            raise MachineError("The evaluator has been closed.")

    @contextmanager
    def building(self, at_most: int | None = None) -> Iterator[None]:
        def has_room() -> bool:
            timing_on_cpu = any(lane.busy and lane.device == "cpu" for lane in self._lanes.values())
            return not timing_on_cpu and self._building < min(self._width, at_most or self._width)

        with self._changed:
            self._wait_until(has_room)
            self._building += 1
        try:
            yield
        finally:
            with self._changed:
                self._building -= 1
                self._changed.notify_all()

    @contextmanager
    def judging(self, devices: list[str], case: Any) -> Iterator[Lane]:
        """A free lane: if possible, one that has the case at hand. A device that is named twice has two."""
        with self._changed:
            lanes = [
                self._lanes.setdefault((device, copy), Lane(device))
                for device, count in Counter(devices).items()
                for copy in range(count)
            ]

            def free() -> list[Lane]:
                return [lane for lane in lanes if not (lane.busy or (lane.device == "cpu" and self._building))]

            self._wait_until(free)
            lane = min(free(), key=lambda lane: (lane.case != case, lane.case is not None))
            lane.busy = True
        try:
            yield lane
        finally:
            with self._changed:
                lane.busy = False
                self._changed.notify_all()

    @property
    def _width(self) -> int:
        judges = sum(lane.device != "cpu" for lane in self._lanes.values())
        return max(1, min(host.cores() - _CORES_FOR_A_JUDGE * judges, self._memory // _BUILD_MEMORY))

    def _wait_until(self, ready: Callable[[], object]) -> None:
        self._changed.wait_for(lambda: self._closed or ready())
        self.check_open()
