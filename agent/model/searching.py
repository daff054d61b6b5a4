"""Searches for the regions' kernels within one budget, and stops at its deadline even in the middle of a turn."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import nullcontext, suppress
from pathlib import Path

from agent.export.vetting import Vetted, first_that_holds
from agent.fuser.proposer import AUTHOR as FUSER
from agent.llm.proposers.base import Proposer, affects_every_problem
from agent.llm.proposers.choice import open_proposer
from agent.llm.redact_keys import redact
from agent.model.finding import Region
from agent.model.progress import Progress
from agent.options import Options
from agent.search.budget import Budget
from agent.search.jobs import Job, Jobs, job_count
from agent.search.loop import Search
from agent.search.session import Session
from agent.store.events import Event, Note, Settled
from agent.store.records import Origin
from agent.store.runs import Run, find_run
from agent.store.solutions import Solution, load_solution
from evaluator import FusewrightError, MachineError, UsageError
from evaluator.process.background import in_background
from evaluator.source.static import parse

_MOST_SEEDS = 2


class RegionSearch:
    """`earlier_runs` are those of an unfinished call, by their contests' keys. They are carried on.

    `reserve` is the seconds that must be left for what follows. `on_start` is called when a region gets its run.
    """

    def __init__(
        self,
        options: Options,
        progress: Progress,
        reserve: float,
        earlier_runs: dict[str, str],
        on_start: Callable[[], None],
    ) -> None:
        self._options, self._progress, self._reserve = options, progress, reserve
        self._earlier_runs, self._on_start = earlier_runs, on_start
        self._budget = Budget(options, seconds_spent=progress.seconds + reserve)
        self._outcomes: dict[Region, Vetted | str] = {}
        self._faults: list[MachineError] = []
        self._lock, self._over = threading.Lock(), False
        self._begun, self._ended, self._start = 0, 0, progress.seconds
        self.finished = True  # else a limit has cut some search short

    def carry_out(self, regions: list[Region]) -> dict[Region, Vetted | str]:
        """Each region's kernel, or why it has none."""
        options, self._total = self._options, len(regions)
        self._jobs = job_count(options, len(regions))
        if regions and not self._budget.out_of_time:
            writes = options.fuser or options.model or options.command
            with open_proposer(options) if writes else nullcontext() as proposer, Jobs(options, self._jobs) as jobs:
                jobs.machine()
                work = in_background(jobs.work_through, regions, lambda job, region: self._work(job, region, proposer))
                try:
                    left = max(0, self._progress.seconds_left - self._reserve)
                    wait([work], timeout=left if math.isfinite(left) else None)
                finally:
                    with self._lock:  # from here on, a failure comes from the closing of the venues
                        self._over = True
                if work.done():
                    work.result()
        if self._faults and len(self._faults) == len(regions):  # such as a missing compiler
            raise self._faults[0]
        self.finished &= self._ended == len(regions)
        return {region: self._outcomes.get(region) or self._out_of_time for region in regions}

    @property
    def _out_of_time(self) -> str:
        return f"the limit of {self._options.max_minutes:g} minutes is reached"

    def _work(self, job: Job, region: Region, proposer: Proposer | None) -> None:
        assert region.problem
        with self._lock:
            self._begun += 1
            number = self._begun
        facts = f"{region.share:.0%} of the time, {region.recoverable_ms:.3g} ms to recover"
        self._say(f"Region {number} of {self._total}: {region.problem.name}, {facts}")
        budget = self._budget.portion(self._jobs / (self._total - number + 1))
        try:
            outcome = self._search(job, region, proposer, budget)
        except FusewrightError as error:
            if affects_every_problem(error):
                raise
            outcome = str(error)
            if isinstance(error, MachineError) and not self._over:
                self._faults.append(error)
        with self._lock:
            if not self._over:
                self._outcomes[region], self._ended = outcome, self._ended + 1
                each = (self._progress.seconds - self._start) / self._ended
                self._progress.expect(each * (self._total - self._ended) + self._reserve)

    def _search(self, job: Job, region: Region, proposer: Proposer | None, budget: Budget) -> Vetted | str:
        assert region.problem
        options = job.options.model_copy(update={"precision": region.precision, "mode": region.mode})
        session = Session(job.venue, region.problem, options, resize=False)
        region.contest, run = session.contest, self._reopen(session)
        if not (proposer or run):
            held = first_that_holds(session, session.stored())
            if isinstance(held, Vetted):  # the fuser would write the same again
                return held
            if not (options.fuser or region.stored):
                return (
                    held if session.stored() else f"it has no kernel yet: see `fusewright prompt {region.problem.name}`"
                )
        job.venue.require(session.backend, session.settings)
        notes: list[str] = []

        def listen(run: Run, event: Event) -> None:
            if isinstance(event, Note):
                notes.append(event.text)
            elif isinstance(event, Settled):
                self._settled(region, session, run, event)

        run = run or session.start_run(listen)
        run.listener, region.run = listen, run.id
        with self._lock:
            self._on_start()
        for attempt in run.attempts:
            if attempt.settled:
                self._keep_if_stored(region, session, run, attempt.settled)
        if not run.attempts and _seed(session, run, region.stored):
            run = session.start_run(listen)  # the fuser stays out of a run that has a verified attempt
            region.run = run.id
        if Search(session, run, proposer, budget).carry_out() in budget.limits_reached():
            self.finished = False
        if not session.stored():
            failures = [f"its kernel is {a.verdict.status}: {a.verdict.reason}" for a in run.attempts if a.verdict]
            return next(iter([*failures[-1:], *notes]), "no kernel was written")
        return first_that_holds(session, session.stored(), run)

    def _settled(self, region: Region, session: Session, run: Run, event: Settled) -> None:
        verdict = event.verdict
        speedups = "".join(f", {speedup:.2f}x {name}" for name, speedup in verdict.speedups.items())
        self._say(f"  {session.problem.name}, attempt {event.number}: {verdict.status}{speedups}")
        self._keep_if_stored(region, session, run, event)

    def _keep_if_stored(self, region: Region, session: Session, run: Run, event: Settled) -> None:
        """In case the deadline comes before the search ends."""
        if event.stored and Path(event.stored).exists():
            with suppress(UsageError):
                vetted = first_that_holds(session, [load_solution(Path(event.stored).parent)], run)
                with self._lock:
                    if isinstance(vetted, Vetted) and not self._over:
                        self._outcomes[region] = vetted

    def _reopen(self, session: Session) -> Run | None:
        """The unfinished call's run for this region, if the same model was asked."""
        name = self._earlier_runs.get(session.contest.key)
        with suppress(UsageError):  # a damaged run is searched anew
            if name and (folder := find_run(self._options.workspace, name)):
                run, options = Run.open(folder), self._options
                asked = {"model": options.model, "command": options.command}
                if all(run.header.options.get(key) == (value and redact(value)) for key, value in asked.items()):
                    return run
        return None

    def _say(self, text: str) -> None:
        if not self._over:
            self._progress.say(text)


def _seed(session: Session, run: Run, others: list[Solution]) -> bool:
    """A stored kernel is the first attempt. If it fails at these constants, a model is asked to repair it.

    Returns whether it only passed by falling back to PyTorch. The fuser's own are written anew for other constants.
    """
    own = session.stored()
    others = [each for each in others if not (session.options.fuser and each.record.origin.author == FUSER)]
    for solution in (own or others)[:_MOST_SEEDS]:
        with suppress(UsageError):  # it has been edited since it was verified
            source = solution.source() if own else _tunable_again(solution.source())
            origin = Origin(author=solution.record.origin.author, approach=f"stored as {solution.folder.name}")
            run.propose(0, origin, {"reply.md": source})
    session.settle(run)
    passed = [attempt.verdict for attempt in run.attempts if attempt.verdict and attempt.verdict.verified]
    return bool(passed) and all(verdict.backend != "torch" and verdict.own_kernel_share == 0 for verdict in passed)


def _tunable_again(source: str) -> str:
    """A stored source has its choices of constants commented out. Others may be best at other sizes."""
    lines = source.split("\n")
    first = next((row for row, line in enumerate(lines) if line.startswith("# TUNABLE")), len(lines))
    for row in range(first, len(lines)):
        if not lines[row].startswith("#"):
            break
        lines[row] = lines[row][2:]
        with suppress(SyntaxError):
            parse("\n".join(lines[first : row + 1]))
            return "\n".join(lines)
    return source
