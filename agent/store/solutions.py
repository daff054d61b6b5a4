"""Stored solutions, whole and checked."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from agent.store import bundled
from agent.store.files import slug, temporary_beside, write_text, writing
from agent.store.layout import FORMAT_VERSION, RECORD, damaged, folders_in, read_stored, solution_folders, too_new
from agent.store.locks import locked
from agent.store.records import Contest, Record
from agent.store.sharing import share_sources
from evaluator import Problem, UsageError
from evaluator.limits import SOURCE_BYTES
from evaluator.text import digest, read_text

logger = logging.getLogger("fusewright")


@dataclass(frozen=True)
class Solution:
    folder: Path
    record: Record

    @property
    def path(self) -> Path:
        return self.folder / "kernel.py"

    @property
    def time_ms(self) -> float:
        assert self.record.verdict.time_ms
        return self.record.verdict.time_ms

    def source(self) -> str:
        source = read_text(self.path, SOURCE_BYTES).rstrip() + "\n"
        if digest(source) != self.record.source_sha256:
            raise UsageError(
                f"{self.path} has changed since it was verified. Restore it, or judge it anew with `submit`."
            )
        return source

    def problem(self) -> Problem:
        contest, path = self.record.contest, self.folder / "problem.py"
        problem = Problem(name=contest.problem, text=Problem.load(path).text).with_overrides(contest.overrides)
        if problem.digest != contest.problem_sha256:
            raise UsageError(f"{path} has changed since the solution was verified. Restore it.")
        return problem

    def check_export(self, named: Path, output: Path) -> None:
        """Raises if exporting what the user named would lose a file, or would export a kernel for an older problem."""
        output = output.expanduser()
        if output.resolve() == named.resolve() or self.folder.resolve() in output.resolve().parents:
            raise UsageError(f"-o {output} would overwrite what is being exported. Choose another file.")
        is_problem_file = named.is_file() and named.stem == self.record.contest.problem
        if is_problem_file and Problem.load(named).text != self.problem().text:
            raise UsageError(
                f"{named} has changed since its solution was stored. `fusewright run {named}` makes a new one."
            )


class Solutions:
    """Reads the workspace's solutions and the bundled ones, and writes only the workspace's."""

    def __init__(self, workspace: Path) -> None:
        self.root = workspace / "solutions"
        self._workspace = workspace

    def all(self, problem: str | None = None) -> list[Solution]:
        """Those of one problem or of all, fastest first."""
        return sorted(_sound(map(Path, solution_folders(self._workspace, problem))), key=lambda s: s.time_ms)

    def nearest(self, backend: str, likeness: Callable[[str], float], at_least: float) -> Iterator[Solution]:
        """A backend's solutions, by the likeness of their problem's text. Only those that are taken are loaded."""
        ranked = []
        for folder in solution_folders(self._workspace, None):
            if folder.rpartition("/")[2].startswith(f"{backend}-"):
                with suppress(UsageError):
                    ranked.append((-likeness(read_stored(folder, "problem.py").decode()), folder))
        return _sound(Path(folder) for score, folder in sorted(ranked) if -score >= at_least)

    def rivals(self, contest: Contest, backend: str) -> list[Solution]:
        """The workspace's solutions that a new one would replace. Merged workspaces can hold several."""
        alike = (s for s in _sound(folders_in(self.root, contest.problem)) if s.record.contest.key == contest.key)
        return sorted((s for s in alike if s.record.verdict.backend == backend), key=lambda solution: solution.time_ms)

    def locked(self, contest: Contest) -> AbstractContextManager[None]:
        return locked(self.root / slug(contest.problem) / ".lock")

    def add(self, record: Record, source: str, problem: Problem, replacing: list[Solution]) -> Solution:
        """The folder's name comes from its content, so two workspaces merge by copying."""
        assert digest(source) == record.source_sha256, "only the source that was judged may be stored"
        contest = record.contest
        name = f"{record.verdict.backend}-{contest.precision}-{contest.key}-{record.source_sha256[:8]}"
        folder = self.root / slug(contest.problem) / slug(contest.device) / name
        draft = temporary_beside(folder)
        for file, text in [
            ("kernel.py", source),
            ("problem.py", problem.text),
            (RECORD, record.model_dump_json(indent=1) + "\n"),
        ]:
            write_text((folder if folder.exists() else draft) / file, text)
        with writing(folder):
            if draft.exists():
                draft.rename(folder)
        self.remove([old for old in replacing if old.folder != folder])
        if self.root.resolve() == bundled.SOLUTIONS:
            with locked(self.root / ".lock"):
                share_sources(self.root)
        return Solution(folder, record)

    def remove(self, solutions: list[Solution]) -> None:
        for solution in solutions:
            with writing(solution.folder):
                shutil.rmtree(solution.folder.rename(temporary_beside(solution.folder)))


def load_solution(folder: Path) -> Solution:
    try:
        record = Record.model_validate_json(read_text(folder / RECORD, SOURCE_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(folder, f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ")) from None
    if record.format_version > FORMAT_VERSION:
        raise too_new(folder)
    return Solution(folder, record)


def _sound(folders: Iterable[Path]) -> Iterator[Solution]:
    for folder in folders:
        try:
            yield load_solution(folder)
        except UsageError as error:
            logger.warning("%s", error)
