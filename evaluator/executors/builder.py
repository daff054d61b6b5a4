"""Fills a candidate's build folder before a judge sees it, so that no device waits for a compiler."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluator.build.cache import Build
from evaluator.build.fast.headers import applies_to, shared_headers
from evaluator.device.gpu_lock import GpuLock
from evaluator.errors import Failure, MachineError
from evaluator.executors.scheduler import Scheduler
from evaluator.facts import Machine
from evaluator.problem import Problem
from evaluator.process.candidate import Candidate, CandidateWorker, Provisions
from evaluator.process.spawner import Spawner
from evaluator.settings import Settings
from evaluator.source.static import languages_of

logger = logging.getLogger("fusewright")

_PRECOMPILE_SECONDS = 15


@dataclass(frozen=True)
class Precompile:
    """Many kernels compile in their first call. A call on made-up inputs, in another process, fills their cache."""

    device: str
    gpu: str  # the identity of the GPU, for its lock
    script: str  # the constructor's arguments and the inputs' shapes, which only a worker can read
    at_once: int  # as many as fit into the GPU's spare memory


class Builder:
    """Compiles candidates in sandboxed workers, as many at a time as the scheduler allows."""

    def __init__(self, spawner: Spawner, scheduler: Scheduler, run_job: Callable[..., Any]) -> None:
        self._spawner, self._scheduler, self._run_job = spawner, scheduler, run_job
        self._warned = False

    @contextmanager
    def build(
        self,
        source: str,
        problem: Problem,
        settings: Settings,
        machine: Machine,
        stock: bool,
        precompile: Precompile | None,
        line_info: bool,
    ) -> Iterator[tuple[Candidate, Callable[[], None]]]:
        """Hold the built candidate. The function marks its folder as fit for another use."""
        inline, languages = applies_to(source), languages_of(source)
        at_import = inline or any(language.builds_at_import for language in languages)
        with ExitStack() as held:
            headers = self._hold_headers(source, machine, held) if inline and not stock else None
            build = Build(source, machine, inline and not headers, f"{problem.overrides or ''}{'lines' * line_info}")
            provisions = replace(Provisions.of(problem, settings), line_info=line_info)
            candidate = Candidate(source, held.enter_context(build.use()), headers, provisions)
            cached = any(candidate.build.iterdir())
            if not cached and languages and precompile:
                with self._scheduler.building(precompile.at_once):
                    self._precompile(candidate, settings, machine, precompile)
            elif not cached and at_import:
                with self._scheduler.building():
                    CandidateWorker(self._spawner, candidate, settings.on_one_device(), machine).close()
            yield candidate, build.mark_sound

    def _hold_headers(self, source: str, machine: Machine, held: ExitStack) -> Path | None:
        try:
            return held.enter_context(shared_headers(source, machine, self._compile))
        except MachineError as error:
            self._scheduler.check_open()
            if not self._warned:
                self._warned = True
                logger.warning("`load_inline` gets the stock build, which is slower. %s", error)
            return None

    def _compile(self, entry: str, **arguments: Any) -> None:
        with self._scheduler.building():
            self._run_job(entry, **arguments)

    def _precompile(self, candidate: Candidate, settings: Settings, machine: Machine, precompile: Precompile) -> None:
        here = settings.on(precompile.device)
        with (
            closing(GpuLock(precompile.gpu)) as lock,
            CandidateWorker(self._spawner, candidate, here, machine) as worker,
        ):
            lock.claim("shared")
            worker.on_compiling = lambda compiling: lock.claim("none" if compiling else "shared")
            worker.seconds_left = min(worker.seconds_left, _PRECOMPILE_SECONDS)
            with suppress(Failure):  # made-up inputs prove nothing, so the judge finds any fault again
                worker.call("precompile", script=precompile.script)
