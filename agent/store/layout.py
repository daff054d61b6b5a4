"""Where solutions lie: solutions/<problem>/<device>/<name>/, with a kernel, its problem and its record."""

from pathlib import Path

from agent import bundled
from agent.store.files import slug
from evaluator import UsageError

FORMAT_VERSION = 1
RECORD = "record.json"


def folders_in(root: Path, problem: str | None) -> list[Path]:
    """Folders that start with a dot are being written or removed."""
    return [path for path in root.glob(f"{slug(problem) if problem else '*'}/*/[!.]*") if path.is_dir()]


def solution_folders(workspace: Path, problem: str | None) -> list[Path]:
    """The workspace's solutions, and the bundled ones that it does not have too."""
    roots = {root.resolve(): root for root in (bundled.SOLUTIONS, workspace / "solutions")}.values()
    return list({folder.parts[-3:]: folder for root in roots for folder in folders_in(root, problem)}.values())


def damaged(folder: Path, cause: str) -> UsageError:
    fix = "Restore it, or `submit` the kernel beside it again."
    return UsageError(f"{folder / RECORD} is damaged ({cause}), so it is left out. {fix}")


def too_new(folder: Path) -> UsageError:
    return UsageError(f"{folder / RECORD} was written by a newer fusewright, so it is left out. Upgrade to read it.")
