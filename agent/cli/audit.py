"""`audit`: judge a KernelBench run folder, and say where verdicts differ."""

import shlex
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from agent.cli.display import Display, summary_lines
from agent.interop.audit.eval_results import ResultFiles, claims_in
from agent.interop.audit.examination import Examination
from agent.interop.audit.findings import Finding, Skipped, sum_up
from agent.interop.audit.folders import PATTERN, Problems, Sample, samples_in
from agent.interop.audit.state import Audit, find_audit, stamps_of
from agent.options import Options, load_options
from agent.report.console import tell
from agent.report.formatting import describe
from agent.search.jobs import Job, Jobs, job_count
from evaluator import FusewrightError, MachineError, UsageError

_STRAYS_NAMED = 5


def audit(folders: list[Path], output: Path | None, resume: str | None, given: dict[str, Any], as_json: bool) -> int:
    """`folders` are the run's and the problems'."""
    options, output = load_options(given), output and output.expanduser()
    if "protocol" in given:
        raise UsageError("An audit judges under both protocols. Leave out --protocol.")
    if options.backward:
        raise UsageError("KernelBench's samples have no backward pass, so an audit can't have --backward.")
    if resume:
        if not (folder := find_audit(options.workspace, resume)):
            raise UsageError(f"There is no audit '{resume}' in {options.workspace / 'runs'}.")
        if folders:
            tell(f"Warning: --resume has its own folders, so {shlex.join(map(str, folders))} is ignored.")
        state = Audit.open(folder)
        state.output, options = output or state.output, state.resumed_options(given)
    elif len(folders) == 2:
        state = Audit.of(options.workspace, folders[0].expanduser(), folders[1].expanduser(), output)
    else:
        raise UsageError("Name a run folder and the folder of its problems, or an audit to --resume.")
    with Display(as_json) as display:
        return _Auditor(state, display).carry_out(options)


class _Auditor:
    def __init__(self, state: Audit, display: Display) -> None:
        self._state, (self._samples, strays) = state, samples_in(state.run_folder)
        levels = {sample.level for sample in self._samples}
        self._problems, self._files = Problems(state.problem_folder, levels), ResultFiles(state.output, levels)
        if strays:
            more = f" and {len(strays) - _STRAYS_NAMED} more" if len(strays) > _STRAYS_NAMED else ""
            tell(f"Warning: not named like {PATTERN}, so ignored: {', '.join(strays[:_STRAYS_NAMED])}{more}.")
        if state.claims is None:
            state.claims = {s.path.name: claim for s, claim in claims_in(state.run_folder, self._samples).items()}
        self._claims = {s: state.claims[s.path.name] for s in self._samples if s.path.name in state.claims}
        self._display, self._recording = display, threading.Lock()
        self._outcomes: list[Finding | Skipped] = []
        self._stamps: dict[Sample, str] = {}
        self._resumable = True

    @property
    def _findings(self) -> list[Finding]:
        return sorted((found for found in self._outcomes if isinstance(found, Finding)), key=lambda f: f.sample)

    def carry_out(self, options: Options) -> int:
        groups = [self._still_open(list(group)) for _, group in groupby(self._samples, lambda sample: sample.problem)]
        for level in {found.sample.level for found in self._outcomes}:
            self._files.write(level, self._findings)
        if groups := list(filter(None, groups)):
            self._judge(groups, options)
        summary = sum_up(self._outcomes, options.baselines)
        summary["audit"] = self._state.folder.name
        summary["files"] = [str(path) for _, path in sorted(self._files.written.items())]
        self._display.result({"summary": summary}, "\n".join(_summary_lines(summary, self._findings)))
        errors = (outcome.error.exit_code for outcome in self._outcomes if isinstance(outcome, Skipped))
        return max(errors, default=int(summary["verified"] < summary["samples"]))

    def _still_open(self, samples: list[Sample]) -> list[Sample]:
        """Of one problem's samples. The verdicts on the others are taken over."""
        stamps = {}
        with suppress(FusewrightError):  # examining the problem will say why
            stamps = stamps_of(self._problems.find(*samples[0].problem), samples)
        kept = self._state.kept(stamps)
        self._outcomes += kept
        self._stamps |= stamps
        return sorted(set(samples) - {found.sample for found in kept})

    def _judge(self, groups: list[list[Sample]], options: Options) -> None:
        state = self._state
        elsewhere = [] if options.workspace == Path() else ["--workspace", str(options.workspace)]
        command = shlex.join(["fusewright", "audit", "--resume", state.folder.name, *elsewhere])
        with Jobs(options, job_count(options, len(groups))) as jobs, ExitStack() as held:

            def work(job: Job, samples: list[Sample]) -> None:
                outcomes = self._examine(job, samples)
                if not jobs.stopped:
                    self._record(samples[0], outcomes)

            if state.device not in (None, device := jobs.machine().name):
                raise UsageError(f"The audit was begun on {state.device}, and this is {device}. Start a new one.")
            state.device = device
            try:
                held.enter_context(state.claimed())
                state.save(options)
                before = f", {len(self._outcomes)} judged before" if self._outcomes else ""
                tell(f"An audit of {len(self._samples)} samples{before}. If it is stopped: {command}")
            except MachineError as error:  # with -o, an audit needs no workspace
                self._resumable = False
                tell(f"Warning: this audit can't be resumed. {error}")
            self._show_progress(aloud=False)
            try:
                jobs.work_through(groups, work)
            except KeyboardInterrupt:
                for path in list(self._files.written.values()):
                    tell(f"The results so far are in {path}")
                if self._resumable:
                    tell(f"To carry on: {command}")
                raise

    def _examine(self, job: Job, samples: list[Sample]) -> list[Finding | Skipped]:
        strand = "level {}, problem {}".format(*samples[0].problem)
        try:
            examination = Examination(job, lambda text: self._display.doing("", strand, text))
            return examination.carry_out(self._problems.find(*samples[0].problem), samples, self._claims)
        except FusewrightError as error:
            return [Skipped(sample, error) for sample in samples]
        finally:
            self._display.doing("", strand)

    def _record(self, first: Sample, outcomes: list[Finding | Skipped]) -> None:
        with self._recording:
            self._outcomes += outcomes
            if self._resumable:
                self._state.keep([f for f in self._findings if f.sample.problem == first.problem], self._stamps)
            self._files.write(first.level, self._findings)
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
    skipped = f" Skipped: {summary['skipped']} more." if summary["skipped"] else ""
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
