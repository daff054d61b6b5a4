"""runs/<id>/ holds what an audit needs to resume: audit.json, and a file of verdicts for each problem that is done."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, TypeAdapter

from agent.interop.audit.findings import Claim, Finding
from agent.interop.audit.folders import RESULTS, Sample
from agent.options import Options, load_options
from agent.store.files import write_text, writing
from agent.store.paths import StoredPath
from agent.store.records import Contest
from evaluator import Problem, Settings, UsageError, Verdict
from evaluator.limits import MIB, REPLY_BYTES
from evaluator.settings import Precision
from evaluator.text import digest, read_text

FORMAT_VERSION = 1
_HEADER = "audit.json"
_MOST_BYTES = 512 * MIB
_MAY_CHANGE = {"device", "timeout", "build_timeout", "memory_limit_gb", "require_sandbox", "hide_values"}


class _Verdicts(BaseModel):
    stamp: str  # of the sample and its problem, so that an edited file is judged again
    contest: Contest
    ours: Verdict
    theirs: Verdict
    precisions: dict[Precision, str]


_BY_SAMPLE = TypeAdapter(dict[int, _Verdicts])


class Audit(BaseModel):
    """An audit's inputs and settings."""

    format_version: int = FORMAT_VERSION
    run_folder: StoredPath
    problem_folder: StoredPath
    output: StoredPath
    options: dict[str, Any] = {}
    device: str | None = None  # its model, since times on two kinds of device don't compare
    claims: dict[str, Claim] | None = None  # by file name. They are kept because -o may replace the file that has them
    folder: Path = Field(exclude=True)

    @classmethod
    def of(cls, workspace: Path, run_folder: Path, problem_folder: Path, output: Path | None) -> "Audit":
        folder = workspace / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-audit-{secrets.token_hex(2)}"
        return cls(
            run_folder=run_folder, problem_folder=problem_folder, output=output or folder / RESULTS, folder=folder
        )

    @classmethod
    def open(cls, folder: Path) -> "Audit":
        try:
            stored = json.loads(read_text(folder / _HEADER, _MOST_BYTES))
            if stored["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{folder} was written by a newer fusewright. Upgrade to read it.")
            return cls.model_validate(stored | {"folder": folder})
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{folder / _HEADER} is damaged. Restore it, or start a new audit.") from None

    def resumed_options(self, given: dict[str, Any]) -> Options:
        saved, options = load_options({}, self.options), load_options(given, self.options)
        fixed = sorted({*Settings.model_fields, "overrides"} - _MAY_CHANGE)
        if changed := next((name for name in fixed if getattr(saved, name) != getattr(options, name)), None):
            flag = changed.replace("overrides", "set").replace("_", "-")
            raise UsageError(f"An audit keeps its --{flag}, so that its results compare. Start a new one.")
        return options

    def save(self, options: Options) -> None:
        """JSON has no tuples, so overrides are kept as written."""
        self.options = options.model_dump(
            mode="json", include={*Settings.model_fields, "ray", "jobs"}, exclude_none=True
        )
        self.options["set"] = {name: repr(value) for name, value in options.overrides.items()}
        paths = {name: getattr(self, name).absolute() for name in ("run_folder", "problem_folder", "output")}
        write_text(self.folder / _HEADER, self.model_copy(update=paths).model_dump_json(indent=1) + "\n")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lock = FileLock(self.folder / ".lock", timeout=0)
        with writing(self.folder):
            try:
                lock.acquire()
            except Timeout:
                raise UsageError(f"Another command is working on {self.folder.name}. Let it end, or stop it.") from None
        try:
            yield
        finally:
            lock.release()

    def keep(self, findings: list[Finding], stamps: dict[Sample, str]) -> None:
        """All those of one problem."""
        kept = {
            found.sample.sample_id: _Verdicts(
                stamp=stamps.get(found.sample, ""),
                contest=found.contest,
                ours=found.ours,
                theirs=found.theirs,
                precisions=found.precisions,
            )
            for found in findings
        }
        if findings:
            write_text(self._file(findings[0].sample), _BY_SAMPLE.dump_json(kept).decode() + "\n")

    def kept(self, stamps: dict[Sample, str]) -> list[Finding]:
        """Of these samples of one problem, the findings that still hold."""
        try:
            stored = _BY_SAMPLE.validate_json(read_text(self._file(min(stamps)), _MOST_BYTES))
        except (UsageError, ValueError):  # it has not been judged, or must be judged again
            return []
        return [
            Finding(sample, it.contest, it.ours, it.theirs, it.precisions, (self.claims or {}).get(sample.path.name))
            for sample, stamp in stamps.items()
            if (it := stored.get(sample.sample_id)) and it.stamp == stamp
        ]

    def _file(self, sample: Sample) -> Path:
        return self.folder / "verdicts" / f"level_{sample.level}_problem_{sample.problem_id}.json"


def stamps_of(problem: Path, samples: list[Sample]) -> dict[Sample, str]:
    """A sample that can't be read has none."""
    text, stamps = Problem.load(problem).text, {}
    for sample in samples:
        with suppress(UsageError):
            stamps[sample] = digest(f"{text}\0{read_text(sample.path, REPLY_BYTES)}")
    return stamps


def find_audit(workspace: Path, name: str) -> Path | None:
    """By its id or its folder."""
    return next((path for path in (workspace / "runs" / name, Path(name)) if (path / _HEADER).is_file()), None)
