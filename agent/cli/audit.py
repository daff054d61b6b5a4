"""`audit`: judge a KernelBench run folder, and say where verdicts differ."""

import secrets
import threading
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from agent.cli.display import Display, summary_lines
from agent.interop.audit.eval_results import ResultFiles, claims_in
from agent.interop.audit.examination import Examination
from agent.interop.audit.findings import Finding, Skipped, sum_up
from agent.interop.audit.folders import PATTERN, RESULTS, Problems, Sample, samples_in
from agent.options import Options, load_options
from agent.report.console import tell
from agent.report.formatting import describe
from agent.search.jobs import Job, Jobs, job_count
from evaluator import FusewrightError, UsageError

_STRAYS_NAMED = 5


def audit(run_folder: Path, problem_folder: Path, output: Path | None, given: dict[str, Any], as_json: bool) -> int:
    options = load_options(given)
    if "protocol" in given:
        raise UsageError("An audit judges under both protocols. Leave out --protocol.")
    name = f"{datetime.now():%Y%m%d-%H%M%S}-audit-{secrets.token_hex(2)}"
    output = output.expanduser() if output else options.workspace / "runs" / name / RESULTS
    with Display(as_json) as display:
        return _Audit(run_folder.expanduser(), problem_folder.expanduser(), output, display).carry_out(options)


class _Audit:
    def __init__(self, run_folder: Path, problem_folder: Path, output: Path, display: Display) -> None:
        self._samples, strays = samples_in(run_folder)
        levels = {sample.level for sample in self._samples}
        self._problems, self._files = Problems(problem_folder, levels), ResultFiles(output, levels)
        if strays:
            more = f" and {len(strays) - _STRAYS_NAMED} more" * (len(strays) > _STRAYS_NAMED)
            tell(f"Warning: not named like {PATTERN}, so ignored: {', '.join(strays[:_STRAYS_NAMED])}{more}.")
        self._claims = claims_in(run_folder, self._samples)
        self._display, self._recording = display, threading.Lock()
        self._outcomes: list[Finding | Skipped] = []

    @property
    def _findings(self) -> list[Finding]:
        return sorted((found for found in self._outcomes if isinstance(found, Finding)), key=lambda f: f.sample)

    def carry_out(self, options: Options) -> int:
        groups = [list(group) for _, group in groupby(self._samples, lambda sample: sample.problem)]
        with Jobs(options, job_count(options, len(groups))) as jobs:

            def work(job: Job, samples: list[Sample]) -> None:
                outcomes = self._examine(job, samples)
                if not jobs.stopped:
                    self._record(samples[0].level, outcomes)

            jobs.machine()
            self._show_progress(aloud=False)
            try:
                jobs.work_through(groups, work)
            except KeyboardInterrupt:
                for path in list(self._files.written.values()):
                    tell(f"The results so far are in {path}")
                raise
        summary = sum_up(self._outcomes, options.baselines)
        summary["files"] = [str(path) for _, path in sorted(self._files.written.items())]
        self._display.result({"summary": summary}, "\n".join(_summary_lines(summary, self._findings)))
        errors = (outcome.error.exit_code for outcome in self._outcomes if isinstance(outcome, Skipped))
        return max(errors, default=int(summary["verified"] < summary["samples"]))

    def _examine(self, job: Job, samples: list[Sample]) -> list[Finding | Skipped]:
        strand = "level {}, problem {}".format(*samples[0].problem)
        try:
            examination = Examination(job, lambda text: self._display.doing("", strand, text))
            return examination.carry_out(self._problems.find(*samples[0].problem), samples, self._claims)
        except FusewrightError as error:
            return [Skipped(sample, error) for sample in samples]
        finally:
            self._display.doing("", strand)

    def _record(self, level: int, outcomes: list[Finding | Skipped]) -> None:
        with self._recording:
            self._outcomes += outcomes
            self._files.write(level, self._findings)
            for outcome in outcomes:
                self._display.result(outcome.line, "\n    ".join(_outcome_lines(outcome)))
            self._show_progress(aloud=True)

    def _show_progress(self, aloud: bool) -> None:
        verified = sum(found.ours.verified for found in self._findings)
        self._display.progress(len(self._outcomes), len(self._samples), f"{verified} verified", aloud)


def _title(sample: Sample) -> str:
    return f"level {sample.level}, problem {sample.problem_id}, sample {sample.sample_id}"


def _outcome_lines(outcome: Finding | Skipped) -> Iterator[str]:
    if isinstance(outcome, Skipped):
        yield f"{_title(outcome.sample)}: skipped"
        yield from str(outcome.error).splitlines()
        return
    # A kernel may have its sizes written in, so a verdict at other sizes must say so.
    changed = "".join(f", {name}={value}" for name, value in outcome.contest.overrides.items())
    yield f"{_title(outcome.sample)} ({outcome.contest.problem}{changed}): {describe(outcome.ours)}"
    if outcome.protocols_differ:
        yield "KernelBench's protocol " + ("passes it" if outcome.theirs.verified else "fails it:")
        yield from outcome.theirs.reason.splitlines()
    if outcome.precisions:
        yield f"strictest precision that it passes: {outcome.strictest_precision or 'none'}"
    if claim := outcome.claim:
        time = f", {claim.time_ms:.4g} ms" if claim.time_ms else ""
        yield f"the run claims: {'correct' if claim.correct else 'not correct'}{time}"


def _summary_lines(summary: dict[str, Any], findings: list[Finding]) -> Iterator[str]:
    skipped = f" Skipped: {summary['skipped']} more." * bool(summary["skipped"])
    yield (
        f"\nSamples judged: {len(findings)}, of which we verify {summary['verified']} and KernelBench's protocol "
        f"passes {summary['kernelbench_passed']}.{skipped}"
    )
    differences = {
        "Pass only KernelBench's protocol": [f for f in findings if f.protocols_differ and f.theirs.verified],
        "Pass only ours": [f for f in findings if f.protocols_differ and f.ours.verified],
        "Claimed correct, but not verified": [f for f in findings if f.claim_differs and not f.ours.verified],
        "Claimed not correct, but verified": [f for f in findings if f.claim_differs and f.ours.verified],
    }
    for title, differing in differences.items():
        if differing:
            yield f"{title}: {len(differing)}"
            yield from (f"    {_title(found.sample)}" for found in differing)
    if summary["claims"]:
        yield f"Of the run's own claims, {summary['claims_differ']} of {summary['claims']} differ from our verdict."
    if findings:
        counts = ", ".join(f"{name} {count}" for name, count in summary["strictest_precision"].items())
        yield f"Strictest precision passed: {counts}."
        yield "\nBy each problem's fastest sample:"
        yield from summary_lines(summary["best_samples"])
    yield from (f"Our results are in {path}" for path in summary["files"])
