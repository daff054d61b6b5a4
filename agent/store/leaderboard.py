"""Lists, filters and ranks stored solutions. Records are read as plain JSON, since their models are slow to build."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # over twice as fast as the standard library's

from agent.store import catalogue
from agent.store.layout import FORMAT_VERSION, RECORD, damaged, read_stored, solution_folders, too_new
from agent.store.results import result_line
from evaluator import UsageError

logger = logging.getLogger("fusewright")


@dataclass(frozen=True)
class Entry:
    contest: tuple[str, ...]  # equal for the solutions that compete
    on_gpu: bool
    line: dict[str, Any]  # as --json prints it

    @property
    def folder(self) -> Path:
        return Path(self.line["path"]).parent


class Leaderboard:
    """The workspace's solutions and the bundled ones."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self.damaged = 0

    def entries(self, name: str | None = None, **wanted: Any) -> list[Entry]:
        """Those of a problem or a folder of problems, or all, grouped by contest and fastest first.

        `wanted` narrows them by device, backend, precision, mode, protocol or overrides.
        """
        found = self._read(name)
        if name and not found and (not self.damaged or Path(name).exists()):
            found = [entry for path in catalogue.find(name, self._workspace) for entry in self._read(path.stem)]
        matching = (entry for entry in found if is_wanted(entry.line, entry.on_gpu, wanted))
        return sorted(matching, key=lambda entry: (entry.contest, entry.line["time_ms"]))

    def rows(self, name: str | None = None, **wanted: Any) -> list[dict[str, Any]]:
        """The best of each contest or, given a name, all, each with its rank. Protocols are listed apart."""
        rows, ranks = [], dict[tuple[str, ...], int]()
        for entry in self.entries(name, **{"protocol": "strict", **wanted}):
            rank = ranks[entry.contest] = ranks.get(entry.contest, 0) + 1
            if name or rank == 1:
                rows.append(entry.line | {"rank": rank})
        return rows

    def one(self, name: str, **wanted: Any) -> Path:
        """The folder of a solution, given its path or its problem: the best in the contest last worked on."""
        for folder in (Path(name), Path(name).parent):
            if (folder / RECORD).is_file():
                return folder
        if not (entries := self.entries(name, **{"protocol": "strict", **wanted})):
            raise UsageError(f"No stored solution of {name} matches. `fusewright run {name}` makes one.")
        latest = max(entries, key=lambda entry: entry.line["date"])
        return next(entry.folder for entry in entries if entry.contest == latest.contest)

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
        return Entry((*texts[:5], str(contest["problem_sha256"])), record["machine"]["device"] != "cpu", line)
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
