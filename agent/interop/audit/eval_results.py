"""KernelBench's eval_results.json: a list of samples under each problem's number. It holds a single level."""

import json
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from agent.interop.audit.findings import Claim, Finding
from agent.interop.audit.folders import RESULTS, Sample
from agent.store.files import write_text
from evaluator import UsageError
from evaluator.limits import MIB
from evaluator.text import read_text

logger = logging.getLogger("fusewright")

_NO_TIME = -1.0  # the layout's mark
_MOST_BYTES = 512 * MIB  # it holds whole compiler logs


class _Entry(BaseModel):
    sample_id: int = 0
    correctness: bool
    runtime: float | None = None

    @field_validator("runtime")
    @classmethod
    def _only_a_time(cls, value: float | None) -> float | None:
        return value if value and 0 < value < math.inf else None


def claims_in(run_folder: Path, samples: list[Sample]) -> dict[Sample, Claim]:
    """What the folder's own results say of its samples. An audit does not need them, so trouble is a warning."""
    path = run_folder / RESULTS
    if not path.exists():
        return {}
    try:
        if len({sample.level for sample in samples}) > 1:
            raise UsageError(f"{path} does not say which of the folder's levels it is about.")
        claims = _read(path)
    except UsageError as error:
        logger.warning("%s Its claims are not compared.", error)
        return {}
    numbered = {(sample.problem_id, sample.sample_id): sample for sample in samples}
    if unfounded := sorted(key for key, claim in claims.items() if claim.correct and key not in numbered):
        first = "problem {}, sample {}".format(*unfounded[0])
        logger.warning("%s calls samples correct that have no kernel: %d, from %s.", path, len(unfounded), first)
    return {sample: claims[key] for key, sample in numbered.items() if key in claims}


def _read(path: Path) -> dict[tuple[int, int], Claim]:
    try:
        stored = json.loads(read_text(path, _MOST_BYTES))
        # Older runs have one entry for a problem, and no list.
        listed = {key: value if isinstance(value, list) else [value] for key, value in stored.items()}
        entries = TypeAdapter(dict[int, list[_Entry]]).validate_python(listed)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is not in KernelBench's layout ({where}: {first['msg']}).") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}).") from None
    except AttributeError:
        raise UsageError(f"{path} is not in KernelBench's layout (it has no object at the top).") from None
    return {(number, e.sample_id): Claim(e.correctness, e.runtime) for number in entries for e in entries[number]}


class ResultFiles:
    """Where our results go: to the file that is named or, of several levels, to that name in a folder for each."""

    def __init__(self, file: Path, levels: set[int]) -> None:
        several = len(levels) > 1
        self._paths = {level: file.parent / f"level{level}" / file.name if several else file for level in levels}
        self.written: dict[int, Path] = {}
        for path in self._paths.values():  # now, not after the first problem's work
            nearest = next(folder for folder in path.resolve().parents if folder.exists())
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a plain file. Name one with -o FILE.")
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise UsageError(f"Can't write {path}: {nearest} is no folder that you may write to.")

    def write(self, level: int, findings: Iterable[Finding]) -> None:
        """A sample that was skipped has no entry, as it has no verdict."""
        results: dict[int, list[dict[str, Any]]] = {}
        for finding in sorted((found for found in findings if found.sample.level == level), key=lambda f: f.sample):
            results.setdefault(finding.sample.problem_id, []).append(_entry(finding))
        if results:
            write_text(self._paths[level].resolve(), json.dumps(results, indent=1) + "\n")
            self.written[level] = self._paths[level]


def _entry(finding: Finding) -> dict[str, Any]:
    verdict, timing = finding.ours, finding.ours.timing
    return {
        "sample_id": finding.sample.sample_id,
        "compiled": verdict.status not in ("no_code", "compile_error"),
        "correctness": verdict.verified,
        "metadata": {"hardware": finding.contest.device, "fusewright": finding.line},
        "runtime": timing.median_ms if timing else _NO_TIME,
        "runtime_stats": {"median": timing.median_ms, "num_trials": timing.calls} if timing else {},
    }
