"""Compiles a candidate for a GPU architecture, on a machine that need not have a GPU."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator.device.architectures import Architecture
from evaluator.errors import Failure, UsageError
from evaluator.executors.scheduler import Scheduler
from evaluator.facts import Machine
from evaluator.process.background import in_background
from evaluator.process.candidate import Candidate, CandidateWorker, Provisions
from evaluator.process.spawner import Spawner
from evaluator.settings import Settings
from evaluator.source import tunables
from evaluator.source.static import check_source, languages_of
from evaluator.verdict import CompileReport

_EMPTY = "ModelNew = object"  # the real source is imported later, once the GPU has a stand-in


def parse_architecture(name: str) -> Architecture:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", name.strip().lower())) or int(found[1]) < 7:
        raise UsageError(f"--arch {name} is no GPU architecture from sm_70 up. Write it like sm_80, sm_90 or sm_100.")
    return Architecture(int(found[1] + found[2]))


@dataclass(frozen=True)
class CompileCheck:
    """Dry runs of one problem's candidates, each in a sandbox and a build folder of its own."""

    spawner: Spawner
    scheduler: Scheduler
    machine: Machine
    settings: Settings
    architecture: Architecture
    provisions: Provisions
    script: str

    def run(self, source: str) -> list[CompileReport]:
        """A report for each combination of the tunable constants."""
        try:
            check_source(source)
            choices = tunables.choices(source) or [{}]
        except Failure as failure:
            return [CompileReport(error=failure.reason)]
        return [future.result() for future in [in_background(self._dry_run, source, values) for values in choices]]

    def _dry_run(self, source: str, values: dict[str, Any]) -> CompileReport:
        settings = self.settings.model_copy(update={"device": "cpu", "timeout": self.settings.build_timeout})
        with self.scheduler.building(), tempfile.TemporaryDirectory(prefix="fusewright-") as folder:
            candidate = Candidate(_EMPTY, Path(folder), provisions=self.provisions)
            try:
                with CandidateWorker(self.spawner, candidate, settings, self.machine) as worker:
                    answer = worker.run(
                        "evaluator.runner.dry_run:dry_run",
                        source=tunables.fixed(source, values),
                        script=self.script,
                        settings=settings,
                        architecture=self.architecture,
                        on_gpu=any(language.on_gpu for language in languages_of(source)),
                        build=candidate.build,
                    )
            except Failure as failure:
                return CompileReport(values=values, error=failure.reason)
        return CompileReport.model_validate(answer).model_copy(update={"values": values})
