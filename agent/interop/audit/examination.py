"""Judges one problem's samples. A change of settings restarts the judge, so each setting gets all of them at once."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from agent.interop.audit.findings import STRICTEST_FIRST, Claim, Finding, Skipped
from agent.interop.audit.folders import Sample
from agent.search.jobs import Job
from agent.search.session import Session, candidate_in
from evaluator import FusewrightError, MachineError, Problem, ProblemError, Settings, Verdict
from evaluator.errors import Failure
from evaluator.languages import needs_gpu
from evaluator.limits import REPLY_BYTES
from evaluator.settings import Precision
from evaluator.source.static import backend_of
from evaluator.text import read_text

_NEVER_RAN = ("no_code", "compile_error")
# A kernel that is written for half types crashes on others. No policy mends the remaining failures.
_DEPENDS_ON_PRECISION = ("verified", "incorrect", "crashed")


class Examination:
    def __init__(self, job: Job, report: Callable[[str], None]) -> None:
        """`report` is told what is being done."""
        self._job, self._report = job, report
        self._options = job.options.model_copy(update={"protocol": "strict", "backend": None})
        self._settings = job.venue.resolve(self._options.settings)
        self._candidates: dict[Sample, str | Failure] = {}

    def carry_out(self, path: Path, samples: list[Sample], claims: Mapping[Sample, Claim]) -> list[Finding | Skipped]:
        """Raises where the problem is broken."""
        problem = Problem.load(path, self._options.overrides)
        skipped = []
        for sample in samples:
            try:
                self._candidates[sample] = self._read(sample)
            except FusewrightError as error:
                skipped.append(Skipped(sample, error))
        findings = self._findings(problem, claims) if self._candidates else []
        return sorted([*findings, *skipped], key=lambda outcome: outcome.sample)

    def _read(self, sample: Sample) -> str | Failure:
        """What this machine can't run is not the sample's failure."""
        candidate = candidate_in(read_text(sample.path, REPLY_BYTES))
        backend = backend_of(candidate) if isinstance(candidate, str) else "torch"
        if needs_gpu(backend) and not self._settings.on_gpu:
            raise MachineError(f"It is written for a GPU ({backend}), and none is in use.")
        self._job.venue.require(backend, self._settings)
        return candidate

    def _findings(self, problem: Problem, claims: Mapping[Sample, Claim]) -> list[Finding]:
        session = Session(self._job.venue, problem, self._options)
        theirs = self._judge(session, self._candidates, protocol="kernelbench", baselines=("eager",))
        ours = theirs | self._judge(session, (s for s in theirs if theirs[s].status not in _NEVER_RAN))
        precisions = self._climb(session, ours)
        return [Finding(s, session.contest, ours[s], theirs[s], precisions[s], claims.get(s)) for s in ours]

    def _climb(self, session: Session, ours: dict[Sample, Verdict]) -> dict[Sample, dict[Precision, str]]:
        """Each sample's status under one policy after another, from the strictest to the first that it passes."""
        statuses: dict[Sample, dict[Precision, str]] = {sample: {} for sample in ours}
        climbing = [sample for sample in ours if ours[sample].status in _DEPENDS_ON_PRECISION]
        known = {_allowance(session.settings): {sample: str(ours[sample].status) for sample in ours}}
        for precision in STRICTEST_FIRST:
            allowance = _allowance(session.settings.model_copy(update={"precision": precision}))
            if allowance not in known:
                known[allowance] = self._statuses(session, climbing, precision)
            for sample in climbing:
                statuses[sample][precision] = known[allowance][sample]
            climbing = [sample for sample in climbing if statuses[sample][precision] != "verified"]
        return statuses

    def _statuses(self, session: Session, samples: list[Sample], precision: Precision) -> dict[Sample, str]:
        try:
            verdicts = self._judge(session, samples, precision=precision, baselines=("eager",))
        except ProblemError:  # such as a reference that does not run in a half type
            return dict.fromkeys(samples, "unverifiable")
        return {sample: verdict.status for sample, verdict in verdicts.items()}

    def _judge(self, session: Session, samples: Iterable[Sample], **changes: Any) -> dict[Sample, Verdict]:
        """Equal sources are judged once, and no judge starts where there is no source."""
        candidates = {sample: self._candidates[sample] for sample in samples}
        settings = session.settings.model_copy(update=changes)
        verdicts: dict[str | Failure, Verdict] = {}
        if sources := list(dict.fromkeys(c for c in candidates.values() if isinstance(c, str))):
            self._report(f"judging {len(sources)}, protocol {settings.protocol}, precision {settings.precision}")
            verdicts.update(zip(sources, self._job.venue.evaluate_all(session.problem, sources, settings), strict=True))
        return {s: Verdict.failed(c) if isinstance(c, Failure) else verdicts[c] for s, c in candidates.items()}


def _allowance(settings: Settings) -> object:
    """Equal for policies that are the same on this device, as `default` and `fp32` are on a CPU."""
    cast = settings.precision if settings.precision in ("fp16", "bf16") else None
    return cast, settings.tf32_convolutions, settings.tf32_products
