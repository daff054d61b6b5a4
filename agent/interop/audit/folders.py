"""Finds the kernels in a KernelBench run folder, and their problems."""

import re
from dataclasses import dataclass
from pathlib import Path

from evaluator import UsageError

PATTERN = "level_L_problem_P_sample_S_kernel.py"
RESULTS = "eval_results.json"

_NUMBER = "(0|[1-9][0-9]*)"  # as that benchmark writes them, so no two files can be one sample
_KERNEL = re.compile(rf"level_{_NUMBER}_problem_{_NUMBER}_sample_{_NUMBER}_kernel\.py")
_COMPANION = re.compile(r"\..*|__pycache__|level_.*_prompt\.txt|generation_config\.yaml|(eval|pass_at_k)_results\.json")
_LEVEL = re.compile(r"level[ _-]?([0-9]+)", re.IGNORECASE)
_PROBLEM = re.compile(r"([0-9]+)(_.*)?\.py")


@dataclass(frozen=True, order=True)
class Sample:
    level: int
    problem_id: int
    sample_id: int
    path: Path

    @property
    def problem(self) -> tuple[int, int]:
        return self.level, self.problem_id


def samples_in(run_folder: Path) -> tuple[list[Sample], list[str]]:
    """The samples in order, and the names of whatever does not belong in a run folder."""
    samples, strays = [], []
    for path in _contents(run_folder):
        if found := _KERNEL.fullmatch(path.name):
            samples.append(Sample(int(found[1]), int(found[2]), int(found[3]), path))
        elif not _COMPANION.fullmatch(path.name):
            strays.append(path.name)
    if not samples:
        inner = next(run_folder.glob("*/level_*_kernel.py"), None)
        raise UsageError(
            f"{run_folder} has no file named like {PATTERN}." + (f" Did you mean {inner.parent}?" if inner else "")
        )
    return sorted(samples), strays


class Problems:
    """Those of a checkout, of its KernelBench/ folder, or of one level's folder."""

    def __init__(self, folder: Path, levels: set[int]) -> None:
        self._folder = folder
        places = [folder / "KernelBench", folder] if (folder / "KernelBench").is_dir() else [folder]
        inside = [path for place in places for path in _contents(place) if path.is_dir()]
        named = ((_LEVEL.fullmatch(path.absolute().name), path) for path in [*inside, folder.resolve()])
        self._levels = {int(found[1]): path for found, path in reversed(list(named)) if found}
        if not self._levels:
            if len(levels) > 1:
                raise UsageError(
                    f"The run has kernels of levels {', '.join(map(str, sorted(levels)))}, and {folder} does not say "
                    "which it holds. Name the folder that has level1/, level2/ and so on."
                )
            self._levels = dict.fromkeys(levels, folder)
        if not any(self._numbered(level) for level in levels):
            raise UsageError(
                f"{folder} has no problem of level {' or '.join(map(str, sorted(levels)))}, such as 19_ReLU.py. "
                "Name a KernelBench checkout, its KernelBench/ folder or that level's folder."
            )

    def find(self, level: int, problem_id: int) -> Path:
        paths = [path for number, path in self._numbered(level) if number == problem_id]
        if not paths:
            raise UsageError(f"{self._folder} has no problem {problem_id} of level {level}.")
        if paths[1:]:
            names = " and ".join(path.name for path in paths)
            raise UsageError(f"Problem {problem_id} could be {names}, in {paths[0].parent}. Keep one of them there.")
        return paths[0]

    def _numbered(self, level: int) -> list[tuple[int, Path]]:
        paths = _contents(self._levels[level]) if level in self._levels else []
        return [(int(found[1]), path) for path in paths if (found := _PROBLEM.fullmatch(path.name))]


def _contents(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Can't read the folder {folder}: {error.strerror}.") from None
