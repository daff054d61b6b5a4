"""The evaluator as its callers see it. All problem and candidate code runs in worker processes."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from evaluator import tunables
from evaluator.cache import Build
from evaluator.errors import Failure, MachineError
from evaluator.facts import Description, Estimate, Machine
from evaluator.limits import GIB
from evaluator.problem import Problem
from evaluator.process.candidate import CandidateWorker
from evaluator.process.spawner import Spawner
from evaluator.process.worker import Worker
from evaluator.settings import Settings
from evaluator.source import backend_of, check_source
from evaluator.text import normalise
from evaluator.venue import Venue
from evaluator.verdict import Backend, Verdict

logger = logging.getLogger("fusewright")

_BUILD_MEMORY = 4 * GIB  # what nvcc needs for a source with torch's headers
_COMPILERS: dict[Backend, tuple[str, str]] = {
    "cpp": ("c++", "No C++ compiler was found. Install g++ (for example `apt install g++`), or set CXX."),
    "cuda": ("nvcc", "nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME."),
    "triton": ("triton", "Triton is not installed. Run `pip install triton`."),
}


class Evaluator(Venue):
    """Judges candidates, one at a time. Work on a problem is done once and kept until the problem changes.

    `private` names folders that candidates must not read, besides the home folder and the current one.
    """

    def __init__(self, private: Iterable[Path] = ()) -> None:
        self._spawner = Spawner(private)
        self._machines: dict[str, Machine] = {}
        self._judge: Worker | None = None
        self._case: tuple[str, Path | None, Settings] | None = None
        self._warned = False

    def __enter__(self) -> "Evaluator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._dismiss_judge()
        self._spawner.close()

    def run_job(self, entry: str, **arguments: Any) -> Any:
        """Call the trusted function `module:name` in a fresh worker that has torch. It must return plain data."""
        with Worker(self._spawner) as worker:
            return worker.run(entry, **arguments)

    def machine(self, device: str = "auto") -> Machine:
        if device not in self._machines:
            machine = Machine.model_validate(self.run_job("evaluator.runtime.machine:probe", device=device))
            self._machines[device] = self._machines[machine.device] = machine
        return self._machines[device]

    def resolve(self, settings: Settings) -> Settings:
        """The same settings, with the device that `auto` or `cuda` stands for."""
        return settings.model_copy(update={"device": self.machine(settings.device).device})

    def require(self, backend: Backend, settings: Settings) -> None:
        """Raise if this machine cannot build for the backend."""
        if backend in _COMPILERS and _COMPILERS[backend][0] not in self.machine(settings.device).versions:
            raise MachineError(_COMPILERS[backend][1])

    def estimate(self, problem: Problem, settings: Settings) -> Estimate:
        return Estimate.model_validate(
            self.run_job("evaluator.judge.cost:estimate", problem=problem, settings=settings)
        )

    def describe(self, problem: Problem, settings: Settings) -> Description:
        return Description.model_validate(self._ask_judge(problem, settings, "describe"))

    def evaluate(self, problem: Problem, source: str, settings: Settings, stock_build: bool = False) -> Verdict:
        """Build, check and time a candidate."""
        return next(self.evaluate_all(problem, [source], settings))

    def evaluate_all(self, problem: Problem, sources: Sequence[str], settings: Settings) -> Iterator[Verdict]:
        """The same for several candidates, which are built side by side and then judged in order."""
        settings = self.resolve(settings)
        self._check_isolation(settings)
        self.describe(problem, settings)  # a broken problem is reported before anything is built
        sources = [normalise(source) for source in sources]
        for source, failure in zip(sources, self.build_all(sources, settings), strict=True):
            try:
                tuned = {} if failure else self._tune(problem, source, settings)
            except Failure as malformed:
                failure = malformed
            if failure:
                verdict = Verdict.failed(failure)
            else:
                verdict = self._verdict(problem, tunables.fixed(source, tuned), settings, "judge")
                verdict = verdict.model_copy(update={"tuned": tuned})
            yield self._explain(verdict.model_copy(update={"backend": backend_of(source)}), settings)

    def memcheck(self, problem: Problem, source: str, settings: Settings, verdict: Verdict) -> Verdict:
        """Add compute-sanitizer's finding, on a GPU that has it, to the verdict on a verified candidate."""
        return self._verdict(problem, source, settings, "memcheck", verdict=verdict)

    def counters(self, problem: Problem, source: str, settings: Settings) -> dict[str, dict[str, float]]:
        """How busy each of a verified candidate's kernels keeps the GPU's units. Empty without Nsight Compute."""
        return self._hand_over(problem, source, settings, "counters", is_sound=lambda _: True)

    def build_all(self, sources: Sequence[str], settings: Settings) -> list[Failure | None]:
        """Import each candidate once, without holding the GPU, so that its build is cached."""
        settings = self.resolve(settings)
        width = min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _BUILD_MEMORY)
        pool = ThreadPoolExecutor(max(1, width))
        try:
            return list(pool.map(lambda source: self._build(source, settings), sources))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, `close` ends the builds

    def _build(self, source: str, settings: Settings) -> Failure | None:
        machine = self.machine(settings.device)
        try:
            check_source(source)
            build = Build(source, machine)
            if not build.cached and backend_of(source) in ("cuda", "cpp"):
                with build.use() as folder:
                    CandidateWorker(self._spawner, source, folder, settings, machine).close()
                    build.mark_sound()
        except Failure as failure:
            return failure
        return None

    def _tune(self, problem: Problem, source: str, settings: Settings) -> dict[str, Any]:
        """The fastest choice of the candidate's tunable constants. If none works, the first, to show why."""
        choices = tunables.choices(source)
        sources = [tunables.fixed(source, choice) for choice in choices]
        times = [
            None if failure else self._hand_over(problem, tuned, settings, "rough_time", is_sound=bool)
            for tuned, failure in zip(sources, self.build_all(sources, settings), strict=True)
        ]
        return min(zip(times, choices, strict=True), key=lambda pair: pair[0] or math.inf, default=(None, {}))[1]

    def _verdict(self, problem: Problem, source: str, settings: Settings, method: str, **more: Any) -> Verdict:
        def ran_to_the_end(answer: Any) -> bool:
            return answer["status"] in ("verified", "incorrect")

        return Verdict.model_validate(self._hand_over(problem, source, settings, method, ran_to_the_end, **more))

    def _hand_over(
        self,
        problem: Problem,
        source: str,
        settings: Settings,
        method: str,
        is_sound: Callable[[Any], bool],
        **more: Any,
    ) -> Any:
        """`is_sound` tells from the judge's answer whether the candidate's build can be used again."""
        build = Build(source, self.machine(settings.device))
        with build.use() as folder:
            answer = self._ask_judge(problem, settings, method, source=source, folder=folder, **more)
            if is_sound(answer):
                build.mark_sound()
        return answer

    def _explain(self, verdict: Verdict, settings: Settings) -> Verdict:
        """A candidate that could not run may have met the wrong device, or a missing compiler."""
        if verdict.status not in ("compile_error", "crashed"):
            return verdict
        if verdict.backend in ("cuda", "triton") and not settings.on_gpu:
            hint = f"This candidate is written for a GPU ({verdict.backend}), but the device is a CPU."
            return verdict.model_copy(update={"reason": f"{hint}\n{verdict.reason}"})
        self.require(verdict.backend, settings)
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

    def _ask_judge(self, problem: Problem, settings: Settings, method: str, **arguments: Any) -> Any:
        settings = self.resolve(settings)
        case = (problem.digest, problem.folder, settings)
        try:
            if self._judge is None or case != self._case:
                self._dismiss_judge()
                self._judge, self._case = Worker(self._spawner, may_spawn=True), case
                machine = self.machine(settings.device)
                self._judge.start("evaluator.judge.judge:Judge", problem=problem, settings=settings, machine=machine)
            return self._judge.call(method, **arguments)
        except BaseException:
            self._dismiss_judge()
            raise

    def _dismiss_judge(self) -> None:
        if self._judge is not None:
            self._judge.close()
            self._judge = None
