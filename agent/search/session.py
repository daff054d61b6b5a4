"""One problem, under one set of options, in one workspace: where candidates are judged and the best are kept."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from agent.llm.redact_keys import redact
from agent.llm.replies.edits import PARENT_FILE, source_in
from agent.options import Options
from agent.search.sizing import fit_to_cpu
from agent.store.events import Activity, Judged, Settled
from agent.store.files import write_text
from agent.store.locks import Busy
from agent.store.outcomes import overall_outcome
from agent.store.records import Contest, Origin, Record
from agent.store.runs import Attempt, Listener, Run, runs_of
from agent.store.solutions import Solution, Solutions
from evaluator import FusewrightError, Problem, Settings, UsageError, Venue, Verdict
from evaluator.device.architectures import Architecture
from evaluator.errors import Failure
from evaluator.facts import Description, Machine
from evaluator.languages import needs_gpu
from evaluator.source import tunables
from evaluator.source.neighbours import standalone
from evaluator.text import digest
from evaluator.verdict import Backend

logger = logging.getLogger("fusewright")


class Session:
    """Judges candidates for one problem, records them in a run, and stores the best."""

    def __init__(
        self, evaluator: Venue, problem: Problem, options: Options, resize: bool = True, recover: bool = True
    ) -> None:
        """With `recover`, it first stores what a stopped run of this contest had verified and not yet stored."""
        self.evaluator, self.options = evaluator, options
        self.machine = evaluator.machine(options.device)
        self.settings = evaluator.resolve(options.settings)
        self.backend: Backend = options.backend or _default_language(self.machine)
        if needs_gpu(self.backend) != self.settings.on_gpu:
            fix = "--device cpu" if self.settings.on_gpu else "--backend cpp, or a machine with a GPU"
            raise UsageError(f"--backend {self.backend} does not run on {self.machine.name}. Use {fix}.")
        self.problem, remark = fit_to_cpu(evaluator, problem, self.settings) if resize else (problem, None)
        if remark:
            logger.info("%s", remark)
        self.contest = Contest.of(self.problem, self.settings, self.machine)
        self._measuring = threading.Lock()  # a turn's prompts are rendered side by side
        self._begun: dict[str, Future[Verdict]] = {}  # by source
        self._beginning = threading.Lock()
        self._judged: set[str] = set()  # the digests of the sources that this session has verified
        self.solutions = Solutions(options.workspace)
        if recover:
            self._finish_promotions()

    @cached_property
    def description(self) -> Description:
        return self.evaluator.describe(self.problem, self.settings)

    def start_run(self, listener: Listener) -> Run:
        _ = self.description  # a problem that does not run leaves nothing behind
        options = self.options.model_dump(
            mode="json", by_alias=True, exclude={"workspace", "overrides"}, exclude_none=True
        )
        saved = {name: redact(value) if isinstance(value, str) else value for name, value in options.items()}
        run = Run.create(self.options.workspace, self.problem, self.contest, saved | {"device": self.settings.device})
        run.listener = listener
        return run

    def stored(self) -> list[Solution]:
        """This contest's solutions, fastest first."""
        return [s for s in self.solutions.all(self.problem.name) if s.record.contest.key == self.contest.key]

    def evaluate(self, candidates: Sequence[str | Failure]) -> Iterator[Verdict]:
        """Judge sources in order, and store nothing. A Failure stands for a reply without one."""
        verdicts = self.evaluator.evaluate_all(
            self.problem, [c for c in candidates if isinstance(c, str)], self.settings
        )
        return (next(verdicts) if isinstance(candidate, str) else Verdict.failed(candidate) for candidate in candidates)

    def begin(self, run: Run, attempt: Attempt) -> str | Failure:
        """Start on an attempt's candidate, unless its verdict is known or under way. `settle` collects it."""
        candidate = _candidate_of(attempt)
        with self._beginning:
            if isinstance(candidate, str) and candidate not in self._begun and not _earlier(run, candidate):
                self._begun[candidate] = self.evaluator.begin(self.problem, candidate, self.settings)
        return candidate

    def settle(self, run: Run) -> None:
        """Judge the run's open attempts, and offer the verified ones to the store."""
        with run.claimed():
            waiting = [attempt for attempt in run.attempts if not attempt.settled]
            candidates = {attempt.number: self.begin(run, attempt) for attempt in waiting if not attempt.verdict}
            for attempt in waiting:
                run.emit(Activity(strand="judge", text=f"building and judging attempt {attempt.number}"))
                if not attempt.verdict:
                    self._judge(run, attempt, candidates[attempt.number])
                self._settle(run, attempt)
        run.emit(Activity(strand="judge"))

    def measured(self, attempt: Attempt, name: str, measure: Callable[[Problem, str, Settings], object]) -> Any:
        """A closer look at a verified attempt, as JSON data. It takes a while, so it is kept with the attempt."""
        path = attempt.folder / f"{name}.json"
        assert attempt.verdict
        with self._measuring:
            if not path.exists():
                found = measure(self.problem, tunables.fixed(attempt.read(), attempt.verdict.tuned), self.settings)
                write_text(path, to_json(found).decode())
        return json.loads(attempt.read(path.name))

    def store(self, source: str, verdict: Verdict, origin: Origin, replacing: list[Solution]) -> Solution:
        record = Record(
            contest=self.contest,
            source_sha256=digest(source),
            inputs=[str(value) for value in self.description.inputs],
            outputs=[str(value) for value in self.description.outputs],
            floor_ms=self.description.floor_ms,
            date=datetime.now(timezone.utc).replace(microsecond=0),
            origin=origin,
            machine=self.machine,
            verdict=verdict,
        )
        return self.solutions.add(record, source, self.problem, replacing)

    def _finish_promotions(self) -> None:
        for run in runs_of(self.options.workspace, self.contest):
            if not _unpromoted(run):
                continue
            try:
                with suppress(Busy), run.claimed():  # a run that is alive stores its own
                    for attempt in _unpromoted(run):
                        if stored := self._settle(run, attempt).stored:
                            logger.info("A stopped run had verified %s. It is now stored as %s.", attempt.id, stored)
            except FusewrightError as error:
                logger.warning("Can't store what the stopped run %s had verified: %s", run.id, error)

    def _settle(self, run: Run, attempt: Attempt) -> Settled:
        settled = self._offer(attempt)
        write_text(attempt.folder / "verdict.json", settled.verdict.model_dump_json(indent=1) + "\n")
        run.emit(settled)
        return settled

    def _judge(self, run: Run, attempt: Attempt, candidate: str | Failure) -> None:
        if isinstance(candidate, Failure):
            run.emit(Judged(number=attempt.number, source_sha256=None, verdict=Verdict.failed(candidate)))
            return
        write_text(attempt.folder / "kernel.py", candidate)
        earlier = _earlier(run, candidate)
        try:
            verdict = earlier.verdict if earlier and earlier.verdict else self._begun[candidate].result()
            repeats = earlier.id if earlier else None
            if verdict.verified and not earlier:
                self._judged.add(digest(tunables.fixed(candidate, verdict.tuned)))
            run.emit(Judged(number=attempt.number, source_sha256=digest(candidate), verdict=verdict, repeats=repeats))
        finally:
            with self._beginning:
                self._begun.pop(candidate, None)

    def _offer(self, attempt: Attempt) -> Settled:
        verdict = attempt.verdict
        assert verdict
        if attempt.repeats or not verdict.verified:
            return Settled(
                number=attempt.number,
                verdict=verdict,
                remark=f"the same source as {attempt.repeats}" if attempt.repeats else "",
            )
        if (judged := _judged_source(attempt)) is None:
            remark = f"not stored, because {attempt.path} is no longer the source that was judged"
            return Settled(number=attempt.number, verdict=verdict, remark=remark)
        source = standalone(tunables.fixed(judged, verdict.tuned), self.problem.text)
        with self.solutions.locked(self.contest):
            rivals = self.solutions.rivals(self.contest, verdict.backend)
            if own := next((rival for rival in rivals if rival.record.origin.attempt == attempt.id), None):
                # The run was stopped after it wrote the solution, and perhaps before it removed the older ones.
                self.solutions.remove([rival for rival in rivals if rival.record.date < own.record.date])
                return Settled(number=attempt.number, verdict=own.record.verdict, stored=str(own.path))
            tidied = attempt.origin.approach == "tidy"
            verdict, remark = self._challenge(source, verdict, rivals[0], tidied) if rivals else (verdict, "")
            if not remark:
                verdict = self._confirm(source, verdict)
            if remark or not verdict.verified:
                return Settled(number=attempt.number, verdict=verdict, remark=remark)
            solution = self.store(source, verdict, attempt.origin, rivals)
        return Settled(number=attempt.number, verdict=verdict, stored=str(solution.path))

    def _confirm(self, source: str, verdict: Verdict) -> Verdict:
        """The checks that are too slow for every candidate: the build that a user would get, and memcheck.

        A record vouches for these very bytes, on this machine and on this day. So a source is also judged again if it
        has gained the problem's modules, or if its verdict comes from an earlier command.
        """
        if verdict.fast_build or digest(source) not in self._judged:
            stock = self.evaluator.evaluate(self.problem, source, self._settings_of(verdict), stock_build=True)
            verdict = stock.model_copy(update={"tuned": verdict.tuned, "tuning": verdict.tuning})
        return self.evaluator.memcheck(self.problem, source, self.settings, verdict) if verdict.verified else verdict

    def _settings_of(self, verdict: Verdict) -> Settings:
        """A second measurement keeps the first one's baselines, which an earlier command may have chosen."""
        baselines = tuple(dict.fromkeys([*self.settings.baselines, *verdict.baselines]))
        return self.settings.model_copy(update={"baselines": baselines})

    def _challenge(self, source: str, verdict: Verdict, holder: Solution, tidied: bool) -> tuple[Verdict, str]:
        """The candidate's latest verdict and, unless it wins by more than the noise, why it does not.

        A tidied version of a kernel only has to be no slower.
        """
        try:
            holder_source = holder.source()
        except UsageError as error:
            logger.warning("%s", error)
            return verdict, "" if digest(source) == holder.record.source_sha256 else f"{holder.path} is in the way"
        if holder_source == source:
            return verdict, f"already stored as {holder.path}"
        held = holder.record.verdict
        if verdict.fallbacks and _wins_everywhere(held):
            return verdict, f"its own kernels do not run at every size, as those of {holder.path} do"
        if held.fallbacks and _wins_everywhere(verdict):
            return verdict, ""
        # On another day the whole machine may be slower, so a better speed-up earns a second look too.
        better_speedup = verdict.speedups["eager"] > holder.record.verdict.speedups["eager"]
        if (verdict.time_ms or 0) >= holder.time_ms and not (better_speedup or tidied):
            return verdict, f"not faster than {holder.path}"
        old, new = self.evaluator.evaluate_all(self.problem, [holder_source, source], self._settings_of(verdict))
        new = new.model_copy(update={"tuned": verdict.tuned, "tuning": verdict.tuning})
        if tidied and new.timing and old.timing:
            no_slower = new.timing.median_ms <= max(old.timing.high_ms, 1.01 * old.timing.median_ms)
            holds = no_slower and len(new.fallbacks) <= len(old.fallbacks)
            return new, "" if holds else f"tidier, but slower than {holder.path}"
        if new.timing and (old.timing is None or new.timing.high_ms < 0.99 * old.timing.low_ms):
            return new, ""
        return new, f"in a second measurement, not faster than {holder.path} by more than the noise"


def _default_language(machine: Machine) -> Backend:
    if (architecture := Architecture.of(machine.architecture)) is None:
        return "cpp"
    return "cuda" if not architecture.suits_triton and "nvcc" in machine.versions else "triton"


def _wins_everywhere(verdict: Verdict) -> bool:
    """A kernel that serves the whole range, and beats the baselines, is worth more than one that is fast at a point."""
    return not verdict.fallbacks and overall_outcome(verdict) == "win"


def _unpromoted(run: Run) -> list[Attempt]:
    """The verified attempts that the store has not been offered yet."""
    return [attempt for attempt in run.attempts if attempt.time_ms and not attempt.settled]


def _judged_source(attempt: Attempt) -> str | None:
    """The source that the attempt's verdict is about, unless both its kernel.py and its reply have changed since."""
    for read in (Attempt.read, _candidate_of):
        with suppress(UsageError):
            source = read(attempt)
            if isinstance(source, str) and digest(source) == attempt.source_sha256:
                return source
    return None


def _earlier(run: Run, source: str) -> Attempt | None:
    sha256 = digest(source)
    return next((attempt for attempt in run.attempts if attempt.source_sha256 == sha256), None)


def _candidate_of(attempt: Attempt) -> str | Failure:
    """A server that sends the reasoning apart cuts at `</think>`, which can leave the answer on the wrong side."""
    reply = attempt.read("reply.md")
    parent = attempt.read(PARENT_FILE) if (attempt.folder / PARENT_FILE).exists() else None
    candidate = candidate_in(reply, attempt.cut_off, parent)
    if isinstance(candidate, Failure) and (attempt.folder / "reasoning.md").exists():
        whole = candidate_in(f"{attempt.read('reasoning.md')}\n</think>\n{reply}", attempt.cut_off)
        return whole if isinstance(whole, str) else candidate
    return candidate


def candidate_in(reply: str, cut_off: bool = False, parent: str | None = None) -> str | Failure:
    try:
        return source_in(reply, cut_off, parent)
    except Failure as failure:
        return failure
