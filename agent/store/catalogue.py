"""From what the user typed to a problem: a file, a built-in name, a region of their network, or a stored solution's."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.store import bundled
from agent.store.files import slug
from agent.store.layout import RECORD, solution_folders
from evaluator import FusewrightError, Problem, ProblemError, UsageError
from evaluator.source.neighbours import without_helpers
from evaluator.text import suggestion

_MAY_BE_DECLARED = {"precision", "mode", "backward"}


@dataclass(frozen=True)
class Listed:
    """A problem, with the settings that it is judged under unless the user chooses others."""

    problem: Problem
    defaults: dict[str, Any]
    keeps_sizes: bool = False  # they are a network's or a stored solution's, so a CPU does not reduce them


def built_in() -> dict[str, Path]:
    return _files_in(bundled.PROBLEMS)


def regions(workspace: Path) -> dict[str, Path]:
    """The problems that `optimize` has written, and any others that the user keeps beside them."""
    known = built_in()
    return {name: path for name, path in _files_in(workspace / "problems").items() if name not in known}


def summaries(workspace: Path) -> list[dict[str, str]]:
    """The built-in problems and then the workspace's, each with the first line of its docstring."""
    listed = []
    for name, path in (built_in() | regions(workspace)).items():
        try:
            summary = Problem.load(path).summary
        except FusewrightError as error:
            summary = str(error)
        listed.append({"problem": name, "summary": summary, "path": str(path)})
    return listed


def find(name: str, workspace: Path = Path()) -> list[Path]:
    """A file, a problem's name, or the files of a folder."""
    path, named = Path(name).expanduser(), built_in() | regions(workspace)
    if path.is_file():
        return [path]
    if known := named.get(name.removesuffix(".py")):
        return [known]
    if not path.is_dir():
        if "/" in name or name.endswith(".py"):
            raise UsageError(f"There is no file or folder {name}.")
        raise UsageError(f"Unknown problem '{name}'.{suggestion(name, named)} `fusewright problems` lists them.")
    files = [file for file in path.glob("*.[pP][yY]") if not file.name.startswith(("_", "."))]
    if not (files := without_helpers(files)):
        raise UsageError(f"The folder {name} has no problem files (*.py).")
    return sorted(
        files, key=lambda file: [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", file.name)]
    )


def find_one(name: str, workspace: Path = Path()) -> Path:
    first, *others = find(name, workspace)
    if others:
        raise UsageError(f"{name} holds {1 + len(others)} problems, and this command takes one. Name its file.")
    return first


def load(name: str, workspace: Path) -> Listed:
    """Where no file has the name, a stored solution's copy of its problem serves, under the same conditions."""
    try:
        path = find_one(name, workspace)
    except UsageError:
        if stored := _latest_stored(name, workspace):
            return stored
        raise
    return listing(Problem.load(path))


def listing(problem: Problem) -> Listed:
    defaults = declared_defaults(problem)
    return Listed(problem, defaults, keeps_sizes=bool(defaults) and problem.folder != bundled.PROBLEMS.resolve())


def declared_defaults(problem: Problem) -> dict[str, Any]:
    """What the problem declares as `JUDGED_WITH = {"precision": "bf16", "mode": "eval"}`."""
    for statement in ast.parse(problem.text).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "JUDGED_WITH":
            try:
                declared = ast.literal_eval(statement.value)
            except (ValueError, TypeError):
                declared = None
            if not isinstance(declared, dict) or declared.keys() - _MAY_BE_DECLARED:
                raise ProblemError(
                    f"In problem {problem.name}, JUDGED_WITH must be a literal dictionary with any of precision, mode "
                    'and backward, such as {"precision": "bf16", "mode": "eval"}.'
                )
            return declared
    return {}


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("[!._]*.py"))}


def _latest_stored(name: str, workspace: Path) -> Listed | None:
    folders = [Path(folder) for folder in solution_folders(workspace, name)] if slug(name) == name else []
    if not any((folder / RECORD).is_file() for folder in folders):
        return None
    from agent.store.solutions import Solutions  # slow to import, and quick commands seldom come here

    if not (solutions := Solutions(workspace).all(name)):
        return None
    latest = max(solutions, key=lambda solution: solution.record.date)
    return Listed(latest.problem(), latest.record.contest.model_dump(include=_MAY_BE_DECLARED), keeps_sizes=True)
