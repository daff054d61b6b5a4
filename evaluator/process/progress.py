"""Tells a waiting user what is going on. Workers name their steps, and the command logs one when it has been silent."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evaluator.process import service
from evaluator.process.spawner import Spawner
from evaluator.process.worker import Worker

logger = logging.getLogger("fusewright.progress")

_SILENT_SECONDS, _REPEAT_SECONDS = 8, 30


def report_progress(step: str) -> None:
    """From inside a worker."""
    service.tell({"progress": step})


class Progress:
    """The steps that are under way, in any thread. The latest one stands for them all."""

    def __init__(self, silent_seconds: float = _SILENT_SECONDS) -> None:
        self._silent_seconds = silent_seconds
        self._steps: dict[object, str] = {}
        self._lock = threading.Lock()
        self._since, self._said = time.monotonic(), ""
        self._watching = False

    @contextmanager
    def step(self, text: str) -> Iterator[None]:
        key = object()
        with self._lock:
            self._steps[key] = text
            if not self._watching:
                self._watching, self._since = True, time.monotonic()
                threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                del self._steps[key]

    def detail(self, text: str) -> None:
        """Say more exactly what the latest step is doing."""
        with self._lock:
            if self._steps:
                self._steps[next(reversed(self._steps))] = text

    def result_shown(self) -> None:
        """A result is progress enough."""
        self._since = time.monotonic()

    def _watch(self) -> None:
        while True:
            time.sleep(self._silent_seconds / 16)
            with self._lock:
                if not self._steps:
                    self._watching = False
                    return
                text = next(reversed(self._steps.values()))
            if time.monotonic() - self._since >= (_REPEAT_SECONDS if text == self._said else self._silent_seconds):
                self._since, self._said = time.monotonic(), text
                logger.info("Still %s.", text)


class ReportingWorker(Worker):
    """A trusted worker that may start others, and whose steps go to `progress`."""

    def __init__(self, spawner: Spawner, progress: Progress) -> None:
        super().__init__(spawner, may_spawn=True)
        self._progress = progress

    def _on_message(self, message: dict[str, Any]) -> None:
        self._progress.detail(str(message.get("progress")))
