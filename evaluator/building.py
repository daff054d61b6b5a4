"""Fills a candidate's build folder before a judge sees it, so that no device waits for a compiler."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from evaluator.cache import Build
from evaluator.errors import Failure
from evaluator.facts import Machine
from evaluator.fastbuild.headers import applies_to, shared_headers
from evaluator.lanes import Lanes
from evaluator.process.candidate import Candidate, CandidateWorker
from evaluator.process.spawner import Spawner
from evaluator.settings import Settings
from evaluator.source import backend_of
from evaluator.turns import Turns

_REHEARSAL_SECONDS = 15


@dataclass(frozen=True)
class Rehearsal:
    """Triton compiles inside the first call. A call on made-up inputs, in a process of its own, fills its cache."""

    device: str
    gpu: str  # whose turns it takes
    script: str  # the constructor's arguments and the inputs' shapes, which only a worker can read
    at_once: int  # as many as fit into the GPU's spare memory


class Builder:
    def __init__(self, spawner: Spawner, lanes: Lanes, run_job: Callable[..., Any]) -> None:
        self._spawner, self._lanes, self._run_job = spawner, lanes, run_job

    @contextmanager
    def build(
        self, source: str, settings: Settings, machine: Machine, stock: bool, rehearsal: Rehearsal | None
    ) -> Iterator[tuple[Candidate, Callable[[], None]]]:
        """Hold the built candidate. The function marks its folder as fit for another use."""
        inline, backend = applies_to(source), backend_of(source)
        headers = shared_headers(source, machine, self._run_job) if inline and not stock else None
        build = Build(source, machine, stock=stock and inline)
        cached = build.cached
        with build.use() as folder:
            candidate = Candidate(source, folder, headers)
            if not cached and backend in ("cuda", "cpp"):  # these compile at import
                with self._lanes.building():
                    CandidateWorker(self._spawner, candidate, settings.on_one_device(), machine).close()
            elif not cached and backend == "triton" and rehearsal:
                # Made-up inputs prove nothing, so the judge finds any fault again.
                with self._lanes.building(rehearsal.at_once), suppress(Failure):
                    self._rehearse(candidate, settings, machine, rehearsal)
            yield candidate, build.mark_sound

    def _rehearse(self, candidate: Candidate, settings: Settings, machine: Machine, rehearsal: Rehearsal) -> None:
        brief = settings.model_copy(update={"device": rehearsal.device, "timeout": _REHEARSAL_SECONDS})
        with (
            closing(Turns(rehearsal.gpu)) as turns,
            CandidateWorker(self._spawner, candidate, brief, machine) as worker,
        ):
            turns.claim("shared")
            worker.on_compiling = lambda compiling: turns.claim("none" if compiling else "shared")
            worker.call("rehearse", script=rehearsal.script)
