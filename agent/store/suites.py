"""runs/<id>.json holds a suite: its options, its problems, and how far each has come. Their attempts are in runs."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from agent.llm.redact_keys import redact
from agent.options import Options
from agent.store.files import write_text
from agent.store.locks import locked
from agent.store.paths import StoredPathText
from evaluator import UsageError
from evaluator.limits import REPLY_BYTES
from evaluator.text import read_text

FORMAT_VERSION = 1


class Member(BaseModel):
    """One of a suite's problems."""

    problem: StoredPathText  # its file's absolute path
    run: str | None = None
    state: Literal["open", "out of budget", "finished"] = "open"


class Suite(BaseModel):
    """The saved state of a search on many problems."""

    format_version: int = FORMAT_VERSION
    options: dict[str, Any] = {}
    seconds: float = Field(0, ge=0)  # spent so far. Tokens and cost are in the runs
    members: list[Member] = Field(min_length=1)
    file: Path = Field(exclude=True)

    @property
    def id(self) -> str:
        return self.file.stem

    @classmethod
    def of(cls, workspace: Path, problems: list[Path]) -> "Suite":
        name = f"{datetime.now():%Y%m%d-%H%M%S}-suite-{secrets.token_hex(2)}.json"
        return cls(file=workspace / "runs" / name, members=[Member(problem=str(path.absolute())) for path in problems])

    @classmethod
    def open(cls, file: Path) -> "Suite":
        try:
            stored = json.loads(read_text(file, REPLY_BYTES))
            if stored["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{file} was written by a newer fusewright. Upgrade to read it.")
            return cls.model_validate(stored | {"file": file})
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{file} is damaged, or is not a suite. Restore it, or start a new one.") from None

    def adopt(self, options: Options) -> None:
        """Keep these options for resuming, without any key. JSON has no tuples, so overrides are kept as written."""
        values = options.model_dump(mode="json", exclude={"workspace", "overrides"}, exclude_none=True)
        self.options = {name: redact(value) if isinstance(value, str) else value for name, value in values.items()}
        self.options["set"] = {name: repr(value) for name, value in options.overrides.items()}

    def save(self) -> None:
        write_text(self.file, json.dumps(self.model_dump(mode="json"), indent=1) + "\n")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Two commands on one suite would pay twice for the same turns."""
        with locked(self.file.with_name(f".{self.id}.lock"), refuse=self.id):
            if self.file.exists():  # the command that held the lock may have got further since this one read the file
                latest = self.open(self.file)
                self.seconds, self.members = latest.seconds, latest.members
            yield


def find_suite(workspace: Path, name: str) -> Path | None:
    """By its id or its file."""
    places = (workspace / "runs" / f"{name.removesuffix('.json')}.json", Path(name))
    return next((path for path in places if path.suffix == ".json" and path.is_file()), None)
