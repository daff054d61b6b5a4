"""Lists, filters and ranks stored solutions. Records are read as plain JSON, since their models are slow to build."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # over twice as fast as the standard library's

from agent.store import bundled
from agent.store.layout import FORMAT_VERSION, RECORD, damaged, read_stored, solution_folders, too_new
from agent.store.results import result_line
from agent.store.variants import ContestId, passes_of, variant_names, variant_order
from evaluator import UsageError
from evaluator.limits import SOURCE_BYTES
from evaluator.text import decode, digest

logger = logging.getLogger("fusewright")


@dataclass(frozen=True)
class Entry:
    """What a listing needs of one stored solution."""

    contest: ContestId  # equal for the solutions that compete
    on_gpu: bool
    source_sha256: str
    line: dict[str, Any]  # as --json prints it

    @property
    def folder(self) -> Path:
        return Path(self.line["path"]).parent

    def check_kernel(self) -> str:
        """One of "intact", "missing" and "edited". Other line ends or another encoding are no edit."""
        try:
            with open(self.line["path"], "rb", buffering=0) as file:  # noqa: PTH123
                data = file.read(min(os.fstat(file.fileno()).st_size, SOURCE_BYTES))
        except OSError:
            return "missing"
        if hashlib.sha256(data).hexdigest() == self.source_sha256:
            return "intact"
        return "intact" if digest(decode(data).rstrip() + "\n") == self.source_sha256 else "edited"


class Leaderboard:
    """The workspace's solutions and the bundled ones."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self.damaged = 0

    def entries(self, name: str | None = None, **wanted: Any) -> list[Entry]:
        """Those of a problem or a folder of problems, or all, grouped by contest and fastest first.

        `wanted` narrows them by device, backend, precision, mode, protocol, backward or overrides.
        """
        found = self._read(name)
        if name and not found and (not self.damaged or Path(name).exists()):
            from agent.store import catalogue  # it takes longer to import than most listings take

            found = [entry for path in catalogue.find(name, self._workspace) for entry in self._read(path.stem)]
        matching = [entry for entry in found if is_wanted(entry.line, entry.on_gpu, wanted)]
        order = {entry.contest: variant_order(entry.contest, entry.line["overrides"]) for entry in matching}
        return sorted(matching, key=lambda entry: (order[entry.contest], entry.line["time_ms"]))

    def rows(self, name: str | None = None, **wanted: Any) -> list[dict[str, Any]]:
        """The best of each contest or, given a name, all, each with its rank. Protocols are listed apart."""
        entries = self.entries(name, **{"protocol": "strict", **wanted})
        variants = variant_names({entry.contest: entry.line["overrides"] for entry in entries})
        rows, ranks = [], dict[ContestId, int]()
        for entry in entries:
            rank = ranks[entry.contest] = ranks.get(entry.contest, 0) + 1
            if name or rank == 1:
                more = {"rank": rank, "variant": variants[entry.contest], "kernel": entry.check_kernel()}
                rows.append(entry.line | more)
        return rows

    def one(self, name: str, **wanted: Any) -> Path:
        """The folder of a solution, given its path or its problem: the best in the contest last worked on.

        The order in which the bundled solutions were recorded means nothing, so there a forward contest with
        the fewest overrides is taken.
        """
        for folder in (Path(name), Path(name).parent):
            if (folder / RECORD).is_file():
                return folder
        if not (entries := self.entries(name, **{"protocol": "strict", **wanted})):
            raise UsageError(f"No stored solution of {name} matches. `fusewright run {name}` makes one.")
        latest_first = sorted(entries, key=lambda entry: entry.line["date"], reverse=True)
        chosen = latest_first[0]
        if chosen.folder.is_relative_to(bundled.SOLUTIONS):
            chosen = min(latest_first, key=lambda entry: (entry.line["backward"], len(entry.line["overrides"])))
        return next(entry.folder for entry in entries if entry.contest == chosen.contest)

    def _read(self, problem: str | None) -> list[Entry]:
        entries = []
        for folder in solution_folders(self._workspace, problem):
            try:
                entries.append(read_entry(folder))
            except UsageError as error:
                if Path(folder).exists():  # else another run has just replaced it
                    self.damaged += 1
                    logger.warning("%s", error)
        return entries


def read_entry(folder: Path | str) -> Entry:
    data = read_stored(folder, RECORD)
    try:
        record = from_json(data)
        if record["format_version"] > FORMAT_VERSION:
            raise too_new(Path(folder))
        contest = record["contest"]
        more = {"author": record["origin"]["author"], **{key: record[key] for key in ("inputs", "floor_ms", "date")}}
        line = result_line(contest, record["verdict"], f"{folder}/kernel.py", **more)
        texts = [
            line[key] for key in ("problem", "device", "precision", "mode", "protocol", "backend", "author", "date")
        ]
        if line["status"] != "verified" or not line["time_ms"] > 0 or not all(isinstance(text, str) for text in texts):
            raise ValueError("a field has an impossible value")
        on_gpu = record["machine"]["device"] != "cpu"
        contest_id = (*texts[:5], passes_of(line["backward"]), str(contest["problem_sha256"]))
        return Entry(contest_id, on_gpu, record["source_sha256"], line)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise damaged(Path(folder), f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from None


def is_wanted(conditions: dict[str, Any], on_gpu: bool, wanted: dict[str, Any]) -> bool:
    def matches(name: str, value: Any) -> bool:
        if name == "device":
            return value == "auto" or on_gpu == (value != "cpu")
        if name == "overrides":  # as JSON, since a stored tuple has become a list
            return all(json.dumps(conditions[name].get(key)) == json.dumps(given) for key, given in value.items())
        return conditions[name] == value

    return all(matches(*item) for item in wanted.items())
