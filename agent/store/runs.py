"""runs/<id>/ holds a run's settings and events, and a folder for each attempt.

The log of events is the run's whole state, and is only ever appended to. Anyone may read it. A writer holds the run's
lock, and first reads whatever was appended since it last looked, so that two commands never give out one number.
"""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from agent.llm.proposers.base import Usage
from agent.store.events import EVENTS, Activity, Event, Judged, Proposed, Settled
from agent.store.files import slug, write_text, writing
from agent.store.locks import locked
from agent.store.paths import StoredPath
from agent.store.records import FORMAT_VERSION, Contest, Origin
from evaluator import Problem, UsageError, Verdict
from evaluator.limits import REPLY_BYTES, SOURCE_BYTES
from evaluator.text import read_text

logger = logging.getLogger("fusewright")


class Header(BaseModel):
    """The content of settings.json."""

    format_version: int = FORMAT_VERSION
    contest: Contest
    problem_folder: StoredPath | None = None
    options: dict[str, Any]


@dataclass
class Attempt:
    """One reply, and what has become of it so far."""

    folder: Path
    number: int
    turn: int
    origin: Origin
    cut_off: bool = False
    source_sha256: str | None = None
    verdict: Verdict | None = None
    repeats: str | None = None
    settled: Settled | None = None

    @property
    def id(self) -> str:
        return self.origin.attempt

    @property
    def path(self) -> Path:
        """The candidate's source or, where there is none, the reply."""
        return self.folder / ("kernel.py" if self.source_sha256 else "reply.md")

    @property
    def time_ms(self) -> float | None:
        return self.verdict.time_ms if self.verdict else None

    def read(self, name: str = "kernel.py") -> str:
        return read_text(self.folder / name, 5 * REPLY_BYTES)


Listener = Callable[["Run", Event], None]


class Run:
    """The attempts of one search or one submission."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.folder, self.header = folder, header
        self.attempts: list[Attempt] = []
        self.listener: Listener = lambda *_: None
        self._lock = threading.RLock()
        self._claims, self._file_lock = 0, ExitStack()
        self._known_events, self._known_bytes = 0, 0  # of the log

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def usage(self) -> Usage:
        return sum((attempt.origin.usage for attempt in self.attempts), Usage())

    @classmethod
    def create(cls, workspace: Path, problem: Problem, contest: Contest, options: dict[str, Any]) -> "Run":
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{slug(problem.name)}-{contest.key}-{secrets.token_hex(2)}"
        run = cls(workspace / "runs" / name, Header(contest=contest, problem_folder=problem.folder, options=options))
        write_text(run.folder / "problem.py", problem.text)
        write_text(run.folder / "settings.json", run.header.model_dump_json(indent=1) + "\n")
        return run

    @classmethod
    def open(cls, folder: Path) -> "Run":
        try:
            run = cls(folder, Header.model_validate_json(read_text(folder / "settings.json", SOURCE_BYTES)))
        except ValidationError:
            raise UsageError(f"{folder / 'settings.json'} is damaged. Restore it, or move the run away.") from None
        if run.header.format_version > FORMAT_VERSION:
            raise UsageError(f"{folder} was written by a newer fusewright. Upgrade to read it.")
        run._catch_up()
        return run

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other commands from writing to the run, or raises Busy if one is. It may nest, from any thread."""
        with self._lock:
            if not self._claims:
                with ExitStack() as taken:
                    taken.enter_context(locked(self.folder / ".lock", refuse=self.id))
                    self._catch_up()
                    self._file_lock = taken.pop_all()
            self._claims += 1
        try:
            yield
        finally:
            with self._lock:
                self._claims -= 1
                if not self._claims:
                    self._file_lock.close()

    def problem(self) -> Problem:
        contest, text = self.header.contest, Problem.load(self.folder / "problem.py").text
        return Problem(name=contest.problem, text=text, overrides=contest.overrides, folder=self.header.problem_folder)

    def attempt(self, number: int) -> Attempt:
        return next(attempt for attempt in self.attempts if attempt.number == number)

    def propose(self, turn: int, origin: Origin, files: dict[str, str], cut_off: bool = False) -> Attempt:
        """Save a reply, with whatever else belongs to it, before anything can go wrong with it."""
        with self._lock, self.claimed():
            number = max((attempt.number for attempt in self.attempts), default=0) + 1
            for name, text in files.items():
                write_text(self._folder_of(number) / name, text)
            origin = origin.model_copy(update={"attempt": f"{self.id}/{number}"})
            self.emit(Proposed(number=number, turn=turn, origin=origin, cut_off=cut_off))
            return self.attempt(number)

    def emit(self, event: Event) -> None:
        with self._lock:
            if not isinstance(event, Activity):
                with self.claimed():
                    self._append(event)
                    self._apply(event)
            self.listener(self, event)

    def _catch_up(self) -> None:
        """Apply the events that other commands have logged, and tell the listener of them."""
        path = self.folder / "events.jsonl"
        if not path.exists():
            return
        with path.open("rb") as log:  # on NFS, only opening a file refreshes its size
            if os.fstat(log.fileno()).st_size == self._known_bytes:
                return
            data = log.read()
        events = list(_events_in(data))
        for event in events[self._known_events :]:
            try:
                self._apply(event)
            except StopIteration:
                continue  # the log has lost the attempt that it is about
            self.listener(self, event)
        self._known_events, self._known_bytes = len(events), len(data)

    def _append(self, event: Event) -> None:
        path = self.folder / "events.jsonl"
        with writing(path), path.open("a+b") as log:
            size = log.tell()
            if size and os.pread(log.fileno(), 1, size - 1) != b"\n":
                log.write(b"\n")  # a kill cut the last line short
            log.write(event.model_dump_json().encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())
            self._known_events, self._known_bytes = self._known_events + 1, log.tell()

    def _apply(self, event: Event) -> None:
        if isinstance(event, Proposed):
            self.attempts.append(
                Attempt(self._folder_of(event.number), event.number, event.turn, event.origin, event.cut_off)
            )
        elif isinstance(event, Judged):
            attempt = self.attempt(event.number)
            attempt.source_sha256, attempt.verdict, attempt.repeats = event.source_sha256, event.verdict, event.repeats
        elif isinstance(event, Settled):
            attempt = self.attempt(event.number)
            attempt.verdict, attempt.settled = event.verdict, event

    def _folder_of(self, number: int) -> Path:
        return self.folder / f"{number:03}"


def _events_in(log: bytes) -> Iterator[Event]:
    for line in log.splitlines():
        try:
            yield EVENTS.validate_json(line)
        except ValidationError:
            continue  # a line that a kill cut short


def find_run(workspace: Path, name: str) -> Path | None:
    """By its id or its folder."""
    return next((path for path in (workspace / "runs" / name, Path(name)) if (path / "settings.json").is_file()), None)


def runs_of(workspace: Path, contest: Contest | None = None, latest: int = 0) -> list[Run]:
    """The runs of one contest, or of all, oldest first. `latest` limits their number."""
    runs = []
    for path in sorted(
        (workspace / "runs").glob(f"*-{contest.key}-*/settings.json" if contest else "*/settings.json"),
        key=os.path.getmtime,
    )[-latest:]:
        try:
            runs.append(Run.open(path.parent))
        except (UsageError, OSError) as error:
            logger.warning("%s", error)
    return runs


def fastest(attempts: list[Attempt]) -> Attempt | None:
    return min(
        (attempt for attempt in attempts if attempt.time_ms), key=lambda attempt: attempt.time_ms or 0, default=None
    )
