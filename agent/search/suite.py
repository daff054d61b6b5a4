"""The search on many problems, under one budget. A problem that is broken does not stop the others."""

import logging
import threading
from pathlib import Path
from typing import Any, Protocol

from agent.llm.proposers.base import Proposer, Usage, affects_every_problem
from agent.options import Options
from agent.search.budget import Budget
from agent.search.jobs import Job, Jobs
from agent.search.loop import Search
from agent.search.session import Session
from agent.store.events import Activity, Event
from agent.store.results import Line, result_line, summarise
from agent.store.runs import Run, fastest
from agent.store.suites import Member, Suite
from evaluator import FusewrightError, Problem, UsageError

logger = logging.getLogger("fusewright")


class Observer(Protocol):
    """May be called from several threads at once."""

    def began(self, member: Member) -> None: ...

    def prepared(self, member: Member, session: Session) -> None: ...

    def happened(self, member: Member, run: Run, event: Event) -> None: ...

    def ended(self, member: Member, outcome: str | FusewrightError) -> None:
        """With why its search stopped, or with the error."""


def prepare(job: Job, problem: Path | Run) -> Session:
    """For a problem's file, or for a run that is to be carried on."""
    if isinstance(problem, Path):
        session = Session(job.venue, Problem.load(problem, job.options.overrides), job.options)
    else:
        session, contest = Session(job.venue, problem.problem(), job.options, resize=False), problem.header.contest
        if contest.key != session.contest.key:
            raise UsageError(f"The run was made on {contest.device} with other settings. Start a new one.")
    job.venue.require(session.backend, session.settings)
    return session


class SuiteSearch:
    def __init__(self, suite: Suite, options: Options, proposer: Proposer | None) -> None:
        self.suite, self._options, self._proposer = suite, options, proposer
        self.budget = Budget(options, suite.seconds)
        # By the member's problem. Errors are not saved, so that a resumed suite tries those problems again.
        self.runs: dict[str, Run | None] = {member.problem: self._reopen(member) for member in suite.members}
        self.errors: dict[str, FusewrightError] = {}
        self._saving = threading.Lock()

    @property
    def open_members(self) -> list[Member]:
        """Those on which work remains, whether or not the budget allows it."""
        return [m for m in self.suite.members if m.state != "finished" and m.problem not in self.errors]

    @property
    def usage(self) -> Usage:
        return sum((run.usage for run in self.runs.values() if run), Usage())

    def begin(self, jobs: Jobs) -> None:
        """From here on the suite can be resumed. Its summary must not mix two kinds of device."""
        name = jobs.machine().name
        if others := {run.header.contest.device for run in self.runs.values() if run} - {name}:
            raise UsageError(f"The suite was begun on {min(others)}, and this is {name}. Start a new one.")
        self.suite.adopt(self._options)
        self._save()

    def carry_out(self, jobs: Jobs, observer: Observer) -> None:
        def work(job: Job, member: Member) -> None:
            if not self._can_afford(member):
                return
            observer.began(member)
            outcome = self._search(job, member, observer)
            if jobs.stopped:
                return
            if isinstance(outcome, FusewrightError):
                self.errors[member.problem] = outcome
            else:
                member.state = "out of budget" if outcome in self.budget.limits_reached() else "finished"
            self._save()
            observer.ended(member, outcome)

        try:
            jobs.work_through(self.open_members, work)
        finally:
            self._save()

    def best(self, member: Member) -> Line | None:
        run = self.runs[member.problem]
        best = fastest(run.attempts) if run else None
        return result_line(run.header.contest, best.verdict, best.path) if run and best else None

    def summary(self) -> dict[str, Any]:
        scores = summarise([self.best(member) for member in self.suite.members], self._options.baselines)
        return {"suite": self.suite.id, "errors": len(self.errors), "unfinished": len(self.open_members), **scores}

    def _can_afford(self, member: Member) -> bool:
        """Without tokens or money, the fuser can still work, and replies that are paid for can still be judged."""
        if self.budget.out_of_time:
            return False
        has_free_work = member.state == "open" and bool(self._options.fuser or member.run)
        return has_free_work or not (self._proposer and self.budget.exhausted())

    def _save(self) -> None:
        with self._saving:
            self.suite.seconds = round(self.budget.seconds, 3)
            self.suite.save()

    def _search(self, job: Job, member: Member, observer: Observer) -> str | FusewrightError:
        def listen(run: Run, event: Event) -> None:
            if not isinstance(event, Activity):
                self._save()  # the time spent, in case of a kill
            observer.happened(member, run, event)

        try:
            run = self.runs[member.problem]
            session = prepare(job, run or Path(member.problem))
            observer.prepared(member, session)
            run = self.runs[member.problem] = run or session.start_run(listen)
            run.listener, member.run, member.state = listen, run.id, "open"
            self._save()
            return Search(session, run, self._proposer, self.budget).carry_out()
        except FusewrightError as error:
            if affects_every_problem(error):
                raise
            return error

    def _reopen(self, member: Member) -> Run | None:
        if member.run is None:
            return None
        try:
            run = Run.open(self.suite.file.parent / member.run)
        except UsageError as error:
            logger.warning("%s So %s starts anew.", error, member.problem)
            member.run, member.state = None, "open"
            return None
        self.budget.charge(run)
        return run
