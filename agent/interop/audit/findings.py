"""What an audit finds out about each sample, and about them all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from agent.interop.audit.folders import Sample
from agent.store.records import Contest
from agent.store.results import Line, result_line, summarise
from evaluator import FusewrightError, Verdict
from evaluator.settings import Precision

STRICTEST_FIRST: tuple[Precision, ...] = ("fp32", "default", "tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Claim:
    """What the run's own results say."""

    correct: bool
    time_ms: float | None


@dataclass(frozen=True)
class Skipped:
    """Nothing is known of this sample, through no fault of its own."""

    sample: Sample
    error: FusewrightError

    @property
    def line(self) -> Line:
        return {**_numbers(self.sample), "path": str(self.sample.path), "skipped": str(self.error)}


@dataclass(frozen=True)
class Finding:
    sample: Sample
    contest: Contest
    ours: Verdict
    theirs: Verdict  # under KernelBench's protocol
    precisions: dict[Precision, str] = field(default_factory=dict)  # the status under each policy that was tried
    claim: Claim | None = None

    @property
    def strictest_precision(self) -> Precision | None:
        return next((name for name in STRICTEST_FIRST if self.precisions.get(name) == "verified"), None)

    @property
    def protocols_differ(self) -> bool:
        return self.ours.verified != self.theirs.verified

    @property
    def claim_differs(self) -> bool:
        return self.claim is not None and self.claim.correct != self.ours.verified

    @property
    def line(self) -> Line:
        claim = self.claim and {"correct": self.claim.correct, "time_ms": self.claim.time_ms}
        return result_line(
            self.contest,
            self.ours,
            self.sample.path,
            **_numbers(self.sample),
            kernelbench={"status": self.theirs.status, "reason": self.theirs.reason},
            protocols_differ=self.protocols_differ,
            strictest_precision=self.strictest_precision,
            precisions=self.precisions,
            claim=claim,
            claim_differs=self.claim_differs,
        )


def _numbers(sample: Sample) -> dict[str, int]:
    return {"level": sample.level, "problem_id": sample.problem_id, "sample_id": sample.sample_id}


def sum_up(outcomes: Sequence[Finding | Skipped], baselines: Sequence[str]) -> dict[str, Any]:
    """Counts of samples and, under `best_samples`, a suite's summary of the fastest of each problem that was judged."""
    findings = sorted((found for found in outcomes if isinstance(found, Finding)), key=lambda found: found.sample)
    best = [
        min((found.line for found in group if found.ours.verified), key=lambda line: line["time_ms"], default=None)
        for _, group in groupby(findings, lambda found: found.sample.problem)
    ]
    strictest = Counter(found.strictest_precision for found in findings)
    return {
        "samples": len(outcomes),
        "skipped": len(outcomes) - len(findings),
        "verified": sum(found.ours.verified for found in findings),
        "kernelbench_passed": sum(found.theirs.verified for found in findings),
        "only_kernelbench": sum(found.protocols_differ and found.theirs.verified for found in findings),
        "only_ours": sum(found.protocols_differ and found.ours.verified for found in findings),
        "strictest_precision": {
            name or "none": strictest[name] for name in (*STRICTEST_FIRST, None) if strictest[name]
        },
        "claims": sum(found.claim is not None for found in findings),
        "claims_differ": sum(found.claim_differs for found in findings),
        "best_samples": summarise(best, baselines),
    }
