"""What the page shows: each contest, with its stored solutions and its attempts."""

from dataclasses import dataclass, field
from functools import cached_property

from agent.llm.proposers.base import Usage
from agent.store.files import slug
from agent.store.outcomes import outcomes, overall_outcome
from agent.store.records import Contest, Origin, Record
from agent.store.variants import ContestId, passes_of
from evaluator import FusewrightError, Verdict
from evaluator.source.axes import Axes, axes_of
from evaluator.source.overrides import apply_overrides


@dataclass(frozen=True)
class File:
    """A file's text, or why there is none."""

    path: str  # from the workspace, so that it holds wherever the page is read
    text: str = ""
    fault: str = ""
    is_code: bool = True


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
    summary: str = ""  # in its author's words
    awaits_storing: bool = False  # it is verified, but its run has not offered it to the store yet
    parent: "Candidate | None" = None

    @property
    def status(self) -> str:
        return self.verdict.status if self.verdict else "not_judged"

    @property
    def time_ms(self) -> float | None:
        return self.verdict.time_ms if self.verdict else None

    @property
    def has_code(self) -> bool:
        return self.file.is_code and not self.file.fault

    @property
    def run(self) -> str:
        return self.origin.attempt.rpartition("/")[0]

    def baselines_with(self, wanted: str) -> list[str]:
        """Those against which it has this outcome."""
        return [name for name, found in outcomes(self.verdict).items() if found == wanted] if self.verdict else []


@dataclass
class ContestResults:
    """One contest's stored solutions, and the attempts of all its runs."""

    contest: Contest
    problem: File
    solutions: list[Candidate] = field(default_factory=list)  # fastest first
    attempts: list[Candidate] = field(default_factory=list)  # oldest first
    variant: str = ""  # what tells it from the problem's other contests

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
    def faster_unstored(self) -> Candidate | None:
        """The fastest attempt that awaits storing, unless a stored solution is at least as fast."""
        to_beat = min((solution.time_ms or 0 for solution in self.solutions), default=float("inf"))
        faster = (a for a in self.attempts if a.awaits_storing and (a.time_ms or 0) < to_beat)
        return min(faster, key=lambda attempt: attempt.time_ms or 0, default=None)

    @cached_property
    def axes(self) -> Axes:
        if "AXES" not in f"{self.problem.text}{self.contest.overrides}":
            return {}
        try:
            return axes_of(apply_overrides(self.problem.text, self.contest.overrides))
        except (FusewrightError, SyntaxError, ValueError):  # its problem.py is lost or was edited
            return {}

    @property
    def contest_id(self) -> ContestId:
        contest = self.contest
        conditions = contest.device, contest.precision, contest.mode, contest.protocol, passes_of(contest.backward)
        return contest.problem, *conditions, contest.problem_sha256

    @property
    def usage(self) -> Usage:
        return sum((attempt.origin.usage for attempt in self.attempts), Usage())


def anchor(contest: Contest) -> str:
    """What follows the # in a link to the contest."""
    return f"{slug(contest.problem)}-{contest.key}"


def outcome(candidate: Candidate | None) -> str:
    """A win, a tie or a loss against the baselines together, or "failed" where nothing is verified."""
    return overall_outcome(candidate.verdict) if candidate and candidate.verdict else "failed"
