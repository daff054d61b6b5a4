"""What the page shows: each contest, with its stored solutions and its attempts."""

from dataclasses import dataclass, field

from agent.llm.proposers.base import Usage
from agent.store.files import slug
from agent.store.records import Contest, Origin, Record
from evaluator import Verdict


@dataclass(frozen=True)
class File:
    """A file's text, or why there is none."""

    path: str  # from the workspace, so that it holds wherever the page is read
    text: str = ""
    fault: str = ""


@dataclass(eq=False)
class Candidate:
    """A stored solution, which has a record, or an attempt, which has a number."""

    id: str
    origin: Origin
    verdict: Verdict | None  # None where its run stopped before judging it
    file: File
    record: Record | None = None
    number: int = 0  # among all the contest's attempts
    remark: str = ""
    parent: "Candidate | None" = None

    @property
    def status(self) -> str:
        return self.verdict.status if self.verdict else "not_judged"

    @property
    def time_ms(self) -> float | None:
        return self.verdict.time_ms if self.verdict else None

    @property
    def has_code(self) -> bool:
        return self.file.path.endswith(".py") and not self.file.fault

    @property
    def slower_than(self) -> list[str]:
        return [name for name, speedup in self.verdict.speedups.items() if speedup < 1] if self.verdict else []


@dataclass
class ContestResults:
    contest: Contest
    problem: File
    solutions: list[Candidate] = field(default_factory=list)  # fastest first
    attempts: list[Candidate] = field(default_factory=list)  # oldest first

    @property
    def id(self) -> str:
        return anchor(self.contest)

    @property
    def ranked(self) -> list[Candidate]:
        """The solutions or, where the store has lost them, the fastest attempt."""
        verified = (attempt for attempt in self.attempts if attempt.time_ms)
        return self.solutions or sorted(verified, key=lambda attempt: attempt.time_ms or 0)[:1]

    @property
    def best(self) -> Candidate | None:
        return next(iter(self.ranked), None)

    @property
    def usage(self) -> Usage:
        return sum((attempt.origin.usage for attempt in self.attempts), Usage())


def anchor(contest: Contest) -> str:
    """What follows the # in a link to the contest."""
    return f"{slug(contest.problem)}-{contest.key}"


def outcome(candidate: Candidate | None) -> str:
    """A win beats every baseline that was measured."""
    return "failed" if candidate is None else "loss" if candidate.slower_than else "win"
