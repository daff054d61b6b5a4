"""Evaluation on this machine. All problem and candidate code runs in worker processes."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from evaluator.device.architectures import Architecture
from evaluator.errors import Failure, MachineError, UsageError
from evaluator.executors.builder import Builder, Precompile
from evaluator.executors.compile_check import CompileCheck, parse_architecture
from evaluator.executors.redact_values import without_values
from evaluator.executors.scheduler import Scheduler
from evaluator.executors.self_test import SelfTest
from evaluator.executors.sweep import sweep
from evaluator.executors.venue import Venue
from evaluator.facts import Description, Machine
from evaluator.judge.tuning import fastest
from evaluator.languages import needs_gpu
from evaluator.problem import Problem
from evaluator.process.candidate import Candidate, Provisions
from evaluator.process.progress import Progress, ReportingWorker
from evaluator.process.spawner import Spawner
from evaluator.process.worker import Worker
from evaluator.settings import Settings
from evaluator.source import tunables
from evaluator.source.static import backend_of, check_source, languages_of
from evaluator.text import normalise
from evaluator.verdict import CompileReport, Stretch, TuningResult, Verdict

logger = logging.getLogger("fusewright")

_CASES_REMEMBERED = 64

Case = tuple[str, Path | None, Settings]


class Evaluator(Venue):
    """Builds candidates side by side, and judges one at a time on each device.

    Work on a problem is done once on each device, and kept until the problem changes.
    `private` names folders that candidates must not read, besides the home folder and the current one.
    """

    def __init__(self, private: Iterable[Path] = ()) -> None:
        self._spawner, self._scheduler = Spawner(private), Scheduler()
        self._builder = Builder(self._spawner, self._scheduler, self.run_job)
        self._machines: dict[str, Machine] = {}
        self._briefings: dict[Case, tuple[Description, Precompile | None]] = {}
        self._probing, self._briefing = threading.RLock(), threading.Lock()
        self._in_flight: set[object] = set()
        self._progress, self._self_test = Progress(), SelfTest(self._spawner)
        self._warned = False

    def close(self) -> None:
        self._scheduler.close()
        self._spawner.close()

    def run_job(self, entry: str, **arguments: Any) -> Any:
        with Worker(self._spawner) as worker:
            return worker.run(entry, **arguments)

    def machine(self, device: str = "auto") -> Machine:
        with self._probing:
            if "," in device:
                first, *others = map(self.machine, device.split(","))
                if unlike := next((other for other in others if other.name != first.name), None):
                    raise UsageError(
                        f"{first.device} is an {first.name} and {unlike.device} an {unlike.name}. "
                        "Their times can't be compared: give --device GPUs of one model."
                    )
                return first
            if device not in self._machines:
                machine = Machine.model_validate(self.run_job("evaluator.device.machine:probe", device=device))
                self._machines[device] = self._machines[machine.device] = machine
            return self._machines[device]

    def describe(self, problem: Problem, settings: Settings) -> Description:
        return self._brief(problem, self.resolve(settings))[0]

    def evaluate(self, problem: Problem, source: str, settings: Settings, stock_build: bool = False) -> Verdict:
        settings, source = self.resolve(settings), normalise(source)
        self._check_isolation(settings)
        self.describe(problem, settings)  # a broken problem is reported before anything is built
        try:
            check_source(source)
            tuning = self._tune(problem, source, settings, stock_build)
            tuned = tunables.fixed(source, fastest(tuning))
            answer = self._hand_over(problem, tuned, settings, stock_build, _asking("judge"), _finished)
            verdict = Verdict.model_validate(answer | {"tuned": fastest(tuning), "tuning": tuning})
        except Failure as failure:
            verdict = Verdict.failed(failure)
        self._progress.result_shown()
        self._scheduler.check_open()  # closing kills candidates, through no fault of theirs
        verdict = self._explain(verdict.model_copy(update={"backend": backend_of(source)}), source, settings)
        return without_values(verdict) if settings.hide_values else verdict

    def memcheck(self, problem: Problem, source: str, settings: Settings, verdict: Verdict) -> Verdict:
        if not self._has_tool("compute-sanitizer", settings):
            return verdict
        stock = not verdict.fast_build
        try:
            answer = self._hand_over(problem, source, settings, stock, _asking("memcheck", verdict=verdict), _finished)
            verdict = Verdict.model_validate(answer)
        except Failure as failure:
            verdict = Verdict.failed(failure)
        return without_values(verdict) if settings.hide_values else verdict

    def counters(self, problem: Problem, source: str, settings: Settings) -> dict[str, dict[str, float]]:
        return self._profile("counters", problem, source, settings)

    def stretches(self, problem: Problem, source: str, settings: Settings) -> dict[str, list[Stretch]]:
        found = self._profile("stretches", problem, source, settings)
        return {name: list(map(Stretch.model_validate, each)) for name, each in found.items()}

    def performance_warnings(self, problem: Problem, source: str, settings: Settings) -> list[str]:
        architecture = self.machine(settings.device).architecture if settings.on_gpu else None
        warnings = self.check(problem, source, settings, architecture)[0].warnings
        return [warning for warning in warnings if "Performance Loss" in warning]

    def check(
        self, problem: Problem, source: str, settings: Settings, architecture: str | None = None
    ) -> list[CompileReport]:
        """Compile without running anything, for this machine's GPU or else for sm_90, unless told otherwise."""
        target = parse_architecture(architecture) if architecture else Architecture.of(self.machine().architecture)
        source, settings = normalise(source), settings.on("cpu")
        self._check_isolation(settings)
        for language in languages_of(source)[:1]:
            self.require(language.name, settings)
        with self._progress.step(f"compiling a candidate for {problem.name}"):
            script = self.run_job("evaluator.judge.outline:outline", problem=problem, settings=settings)
            here = self._spawner, self._scheduler, self.machine("cpu"), settings
            return CompileCheck(*here, target or Architecture(90), Provisions.of(problem, settings), script).run(source)

    def _profile(self, method: str, problem: Problem, source: str, settings: Settings) -> dict[str, Any]:
        if not self._has_tool("ncu", settings):
            return {}
        try:
            return self._hand_over(problem, source, settings, False, _asking(method), lambda _: True, line_info=True)
        except Failure:
            return {}

    def _has_tool(self, name: str, settings: Settings) -> bool:
        machine = self.machine(settings.device)
        return machine.device != "cpu" and name in machine.versions

    def _brief(self, problem: Problem, settings: Settings) -> tuple[Description, Precompile | None]:
        """Remembered, so that a build need not wait for a judge."""
        case = _case(problem, settings)
        if known := self._briefings.get(case):
            return known
        with self._briefing:
            if case not in self._briefings:
                with self._judge(problem, settings) as judge:
                    description, fields = judge.call("describe"), judge.call("precompilation")
                self._briefings[case] = Description.model_validate(description), fields and Precompile(**fields)
                if len(self._briefings) > _CASES_REMEMBERED:
                    del self._briefings[next(iter(self._briefings))]
            return self._briefings[case]

    def _tune(self, problem: Problem, source: str, settings: Settings, stock: bool) -> list[TuningResult]:
        def rough_time(tuned: str, to_beat: Callable[[], float]) -> Any:
            def ask(judge: Worker, candidate: Candidate) -> Any:
                return judge.call("rough_time", candidate=candidate, to_beat=to_beat())

            return self._hand_over(
                problem, tuned, settings, stock, ask, lambda answer: not isinstance(answer, str), True
            )

        results = sweep(source, rough_time)
        if settings.hide_values:  # an error may quote values, so only its status is kept
            return [result.model_copy(update={"error": result.error.partition(":")[0]}) for result in results]
        return results

    def _hand_over(
        self,
        problem: Problem,
        source: str,
        settings: Settings,
        stock: bool,
        ask: Callable[[Worker, Candidate], Any],
        is_sound: Callable[[Any], bool],
        one_of_many: bool = False,
        line_info: bool = False,
    ) -> Any:
        """Build, then ask a judge. `is_sound` tells from the answer whether the build can be used again."""
        settings, ticket = self.resolve(settings), object()
        machine, precompile = self.machine(settings.device), self._brief(problem, settings)[1]
        self._in_flight.add(ticket)
        try:
            # With a judge free, compiling in another process first would only put the verdict off.
            queued = one_of_many or len(self._in_flight) > len(settings.devices)
            with ExitStack() as held:
                held.enter_context(self._progress.step(f"building a candidate for {problem.name}"))
                building = self._builder.build(
                    source, problem, settings, machine, stock, precompile if queued else None, line_info
                )
                candidate, mark_sound = held.enter_context(building)
                answer = ask(held.enter_context(self._judge(problem, settings)), candidate)
                if is_sound(answer):
                    mark_sound()
            return answer
        finally:
            self._in_flight.discard(ticket)

    @contextmanager
    def _judge(self, problem: Problem, settings: Settings) -> Iterator[Worker]:
        case = _case(problem, settings)
        with self._scheduler.judging(settings.devices, case) as lane, self._progress.step(f"judging {problem.name}"):
            try:
                if lane.judge is None or lane.case != case:
                    lane.dismiss()
                    lane.judge, lane.case = ReportingWorker(self._spawner, self._progress), case
                    machine = self.machine(lane.device)
                    here = {"settings": as_run_on(machine, settings.on(lane.device)), "machine": machine}
                    lane.judge.start("evaluator.judge.judge:Judge", problem=problem, **here)
                yield lane.judge
            except BaseException:
                lane.dismiss()
                raise

    def _explain(self, verdict: Verdict, source: str, settings: Settings) -> Verdict:
        """A candidate that could not run may have met the wrong device, or a missing compiler."""
        if verdict.status not in ("compile_error", "crashed"):
            return verdict
        if needs_gpu(verdict.backend) and not settings.on_gpu:
            hint = f"This candidate is written for a GPU ({verdict.backend}), but the device is a CPU."
            return verdict.model_copy(update={"reason": f"{hint}\n{verdict.reason}"})
        self.require(verdict.backend, settings)
        self._self_test.check(source, verdict.backend, self.machine(settings.device))
        return verdict

    def _check_isolation(self, settings: Settings) -> None:
        isolation = self.machine(settings.device).isolation
        if isolation.level == "full":
            return
        missing = " and ".join(means for means in ("landlock", "seccomp") if means not in isolation.means)
        lack = f"This machine lacks {missing}, so the sandbox level is '{isolation.level}'"
        if settings.require_sandbox:
            raise MachineError(f"{lack}. Use a kernel or container that has it, or drop --require-sandbox.")
        if not self._warned:
            self._warned = True
            logger.warning("%s. Judge only candidates that you trust.", lack)


def as_run_on(machine: Machine, settings: Settings) -> Settings:
    """A GPU that has no TF32 computes in fp32, so TF32's error is not allowed on it."""
    architecture = Architecture.of(machine.architecture)
    if architecture and not architecture.has_tf32 and settings.precision in ("default", "tf32"):
        return settings.model_copy(update={"precision": "fp32"})
    return settings


def _case(problem: Problem, settings: Settings) -> Case:
    return problem.digest, problem.folder, settings


def _asking(method: str, **arguments: Any) -> Callable[[Worker, Candidate], Any]:
    return lambda judge, candidate: judge.call(method, candidate=candidate, **arguments)


def _finished(verdict: Any) -> bool:
    return verdict["status"] in ("verified", "incorrect")
