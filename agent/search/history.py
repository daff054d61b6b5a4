"""The one history of a problem's attempts, which `run`, `prompt` and `submit` share.

It has the judged attempts of every run under the same conditions, oldest first. A stored solution whose run is not in
the workspace, such as a bundled one, stands at the start. A run begins by judging the stored best again: that adds no
entry, but brings the verdict of the existing one up to date.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from agent.fuser.proposer import AUTHOR as FUSER
from agent.search.languages import buildable
from agent.search.session import Session
from agent.store.outcomes import overall_outcome
from agent.store.records import Origin, Record
from agent.store.runs import Attempt, Run, runs_of
from agent.store.solutions import Solution
from evaluator import UsageError
from evaluator.languages import NO_KERNEL

_COPY = "stored as "  # how the approach of an attempt begins that only judges a stored solution again
_IDEA = re.compile(r"^[ \t#*_>-]*Idea[*_]*:[ \t*_]*(\S.*)$", re.MULTILINE | re.IGNORECASE)
_IDEA_CHARACTERS = 200


@dataclass(kw_only=True)
class StoredAttempt(Attempt):
    """A stored solution in an attempt's place. It holds its source, since a faster one may remove its folder."""

    record: Record
    source: str
    problem_source: str

    def read(self, name: str = "kernel.py") -> str:
        return self.source

    @property
    def origin_of_a_copy(self) -> Origin:
        return Origin(author=self.origin.author, parent=self.id, approach=_COPY + self.folder.name)


def history(session: Session, run: Run | None = None, before_turn: int = 0) -> list[Attempt]:
    """Of the run in hand, only the attempts before a turn count, so that a resumed turn chooses the same moves."""
    own = [attempt for attempt in run.attempts if attempt.turn < before_turn] if run else []
    others = [attempt for other in _other_runs(session, run) for attempt in other.attempts]
    attempts = [attempt for attempt in others + own if attempt.verdict]
    stored = stored_attempts(session)
    known = {attempt.id for attempt in attempts + (run.attempts if run else [])}
    known |= {attempt.origin.parent or "" for attempt in attempts if _is_copy(attempt)}
    approaches = {attempt.origin.approach for attempt in attempts}
    absent = [s for s in stored if s.id not in known and s.origin_of_a_copy.approach not in approaches]
    return _without_copies([*absent, *attempts], {s.origin_of_a_copy.approach: s.id for s in stored})


def stored_attempts(session: Session) -> list[StoredAttempt]:
    """The solutions under this session's conditions that this machine can build, fastest first."""
    return [] if session.options.fresh else _as_attempts(session, session.stored())


def to_port(session: Session) -> StoredAttempt | None:
    """A model's winning kernel for this problem at other constants or on another GPU. The fuser would start anew."""
    if session.options.fresh:
        return None
    ours = session.contest

    def suits(record: Record) -> bool:
        wins = overall_outcome(record.verdict) == "win" and record.verdict.backend != NO_KERNEL
        elsewhere = record.contest.key != ours.key and record.contest.backward == ours.backward
        return wins and record.origin.author != FUSER and elsewhere

    def nearness(record: Record) -> tuple[bool, bool, float]:
        same_architecture = record.machine.architecture == session.machine.architecture
        return record.contest.precision == ours.precision, same_architecture, min(record.verdict.speedups.values())

    others = [solution for solution in session.solutions.all(ours.problem) if suits(solution.record)]
    return max(_as_attempts(session, others), key=lambda other: nearness(other.record), default=None)


def idea_of(attempt: Attempt) -> str:
    """What its author said that it tries, in the reply's last line that begins with `Idea:`."""
    try:
        ideas = _IDEA.findall(attempt.read("reply.md"))
    except UsageError:
        return ""
    return ideas[-1].strip()[:_IDEA_CHARACTERS] if ideas else ""


def _other_runs(session: Session, run: Run | None) -> list[Run]:
    options = session.options
    runs = [] if options.fresh else runs_of(options.workspace, session.contest)
    if options.hide_values:  # the verdicts of a run without it may quote weights and inputs
        runs = [other for other in runs if other.header.options.get("hide_values")]
    return [other for other in runs if run is None or other.id != run.id]


def _as_attempts(session: Session, solutions: list[Solution]) -> list[StoredAttempt]:
    backends = {NO_KERNEL, *(language.name for language in buildable(session.machine))}
    attempts = []
    for solution in solutions:
        record = solution.record
        if record.verdict.backend not in backends:
            continue
        with suppress(UsageError):  # it has been edited since it was verified
            attempts.append(
                StoredAttempt(
                    folder=solution.folder,
                    number=0,
                    turn=0,
                    origin=record.origin.model_copy(update={"attempt": record.origin.attempt or solution.folder.name}),
                    source_sha256=record.source_sha256,
                    verdict=record.verdict.model_copy(update={"tuning": []} if session.options.hide_values else {}),
                    record=record,
                    source=solution.source(),
                    problem_source=solution.problem().source,
                )
            )
    return attempts


def _is_copy(attempt: Attempt) -> bool:
    return attempt.origin.approach.startswith(_COPY)


def _without_copies(attempts: list[Attempt], originals: dict[str, str]) -> list[Attempt]:
    """`originals` gives, by a copy's approach, the attempt that was stored, for a copy that does not name it."""
    entries: dict[str, Attempt] = {}
    entry_of: dict[str, str] = {}
    for attempt in attempts:
        copied = (attempt.origin.parent or originals.get(attempt.origin.approach)) if _is_copy(attempt) else None
        key = entry_of.setdefault(copied or attempt.id, attempt.id)
        entry_of[attempt.id] = key
        original = entries.setdefault(key, attempt)
        if original is not attempt and original.verdict and attempt.verdict:
            tuning = {"tuned": original.verdict.tuned, "tuning": original.verdict.tuning}  # a copy has one choice
            entries[key] = replace(original, verdict=attempt.verdict.model_copy(update=tuning))
    return list(entries.values())
