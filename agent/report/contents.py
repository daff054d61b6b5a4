"""Reads a workspace's solutions, runs and networks. A damaged file gets a warning and is left out."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent.llm.replies.edits import PARENT_FILE, source_in
from agent.llm.replies.summary import summary_of
from agent.report.contests import Candidate, ContestResults, File, anchor
from agent.store.layout import damaged, solution_folders
from agent.store.leaderboard import is_wanted
from agent.store.networks import NetworkRecord, load_network, network_files
from agent.store.records import Contest
from agent.store.runs import Attempt, Run
from agent.store.solutions import load_solution
from agent.store.variants import variant_names, variant_order
from evaluator import UsageError, Verdict
from evaluator.errors import Failure
from evaluator.limits import REPLY_BYTES, SOURCE_BYTES
from evaluator.text import digest, read_text, shorten

_REPLY_CHARACTERS = 20_000  # of a reply without code


class ReportContents:
    """Everything that a report shows. `wanted` narrows it as it does the leaderboard."""

    def __init__(self, workspace: Path, **wanted: Any) -> None:
        self.wanted = {"protocol": "strict", **wanted}
        self.warnings: list[str] = []
        self._contests: dict[str, ContestResults] = {}
        self._read_each(sorted(map(Path, solution_folders(workspace, None))), self._read_solution)
        self._read_each(_run_folders(workspace), self._read_run)
        self.networks: list[NetworkRecord] = []
        self._read_each(network_files(workspace), lambda file: self.networks.append(load_network(file)))
        self.contests = sorted(self._contests.values(), key=_place_in_listing)
        variants = variant_names({results.contest_id: results.contest.overrides for results in self.contests})
        for results in self.contests:
            results.variant = variants[results.contest_id]
            results.solutions.sort(key=lambda solution: solution.time_ms or 0)
            attempts = {attempt.origin.attempt: attempt for attempt in results.attempts}
            for candidate in (*results.solutions, *results.attempts):
                candidate.parent = attempts.get(candidate.origin.parent or "")
            for solution in results.solutions:
                attempt = attempts.get(solution.origin.attempt)
                solution.summary = attempt.summary if attempt else summary_of("", solution.file.text)

    def _read_each(self, folders: list[Path], read: Callable[[Path], None]) -> None:
        for folder in folders:
            try:
                read(folder)
            except OSError as error:
                self.warnings.append(f"Can't read {error.filename or folder}: {error.strerror}.")
            except UsageError as error:
                if folder.exists():  # else another run has just replaced it
                    self.warnings.append(str(error))

    def _read_solution(self, folder: Path) -> None:
        record = load_solution(folder).record
        if not _is_possible(record.verdict):
            raise damaged(folder, "a time has an impossible value")
        if self._is_wanted(record.contest, record.machine.device, {record.verdict.backend}):
            root = folder.parents[3]
            results = self._results_of(record.contest, folder, root)
            kernel = self._file(folder / "kernel.py", root, record.source_sha256)
            name = f"{results.id}/{record.verdict.backend}-{record.source_sha256[:8]}"
            results.solutions.append(Candidate(name, record.origin, record.verdict, kernel, record=record))

    def _read_run(self, folder: Path) -> None:
        run = Run.open(folder)
        verdicts = [attempt.verdict for attempt in run.attempts if attempt.verdict]
        if not all(map(_is_possible, verdicts)):
            raise UsageError(f"{folder / 'events.jsonl'} is damaged (a time has an impossible value). Restore it.")
        if lost := {*folder.glob("[0-9]*")} - {attempt.folder for attempt in run.attempts}:
            self.warnings.append(f"{folder / 'events.jsonl'} lacks {len(lost)} of the run's attempts. Restore it.")
        options = run.header.options
        backends = {str(options.get("backend")), *(verdict.backend for verdict in verdicts)}
        if run.attempts and self._is_wanted(run.header.contest, str(options.get("device")), backends):
            results = self._results_of(run.header.contest, folder, folder.parents[1])
            for attempt in run.attempts:
                results.attempts.append(self._candidate(attempt, results))

    def _candidate(self, attempt: Attempt, results: ContestResults) -> Candidate:
        number = len(results.attempts) + 1
        file = self._file(attempt.path, attempt.folder.parents[2], attempt.source_sha256)
        if not attempt.verdict:
            file = _with_source(attempt, file)
        candidate = Candidate(f"{results.id}/{number}", attempt.origin, attempt.verdict, file, number=number)
        candidate.remark = attempt.settled.remark if attempt.settled else ""
        candidate.awaits_storing = bool(attempt.time_ms and not attempt.settled and not attempt.repeats)
        if candidate.has_code:
            with suppress(UsageError):  # the source is the evidence, so a lost reply costs only the summary
                candidate.summary = summary_of(attempt.read("reply.md"), file.text)
        return candidate

    def _results_of(self, contest: Contest, folder: Path, root: Path) -> ContestResults:
        if (name := anchor(contest)) not in self._contests:
            self._contests[name] = ContestResults(contest, self._file(folder / "problem.py", root))
        return self._contests[name]

    def _file(self, path: Path, root: Path, sha256: str | None = None) -> File:
        name, is_code = str(path.relative_to(root)), path.suffix == ".py"
        try:
            text = read_text(path, SOURCE_BYTES if is_code else 5 * REPLY_BYTES)
            if sha256 and sha256 not in (digest(text), digest(text.rstrip() + "\n")):
                raise UsageError(f"{path} has changed since it was judged. Restore it, or judge it anew with `submit`.")
        except UsageError as error:
            self.warnings.append(str(error))
            return File(name, fault=str(error), is_code=is_code)
        return File(name, text if is_code else shorten(text, _REPLY_CHARACTERS), is_code=is_code)

    def _is_wanted(self, contest: Contest, device: str, backends: set[str]) -> bool:
        conditions = contest.model_dump()
        return any(is_wanted(conditions | {"backend": name}, device != "cpu", self.wanted) for name in backends)


def _place_in_listing(results: ContestResults) -> tuple[Any, ...]:
    return results.contest.problem.casefold(), variant_order(results.contest_id, results.contest.overrides)


def _with_source(attempt: Attempt, reply: File) -> File:
    """An attempt that was not judged has only its reply, so its source is taken from that, as the judge would."""
    with suppress(Failure, UsageError):
        parent = attempt.read(PARENT_FILE) if (attempt.folder / PARENT_FILE).exists() else None
        return File(reply.path, source_in(attempt.read("reply.md"), attempt.cut_off, parent))
    return reply


def _run_folders(workspace: Path) -> list[Path]:
    """Oldest first. A name starts with the date to the second, and unlike a file's time it survives copying."""

    def age(folder: Path) -> tuple[list[str], float]:
        return folder.name.split("-")[:2], min((path.lstat().st_mtime for path in folder.glob("*.py")), default=0)

    # Either file shows a run, which may have lost the other. An audit's folder has neither.
    files = (file for name in ("settings.json", "events.jsonl") for file in workspace.glob(f"runs/[!.]*/{name}"))
    return sorted({file.parent for file in files}, key=lambda folder: (age(folder), folder))


def _is_possible(verdict: Verdict) -> bool:
    return all(0 < value < math.inf for value in (verdict.time_ms or 1, *verdict.speedups.values()))
