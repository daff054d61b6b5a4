"""The files of a problem's folder that travel with it. The folder may be a whole project, so only named ones do."""

import ast
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from evaluator.build.cache import Entry
from evaluator.errors import MachineError, ProblemError
from evaluator.limits import GIB
from evaluator.problem import Problem
from evaluator.process.cache_root import cache_root
from evaluator.source.neighbours import imported_files
from evaluator.text import decode

WHAT_IS_CARRIED = (
    "A node has its own packages. From the problem's folder it gets only the modules that are imported, "
    "NAME.pt, and files whose relative path is written out in that code."
)
_MOST_BYTES = 2 * GIB

Files = dict[str, bytes]


class Listing(NamedTuple):
    """It stays equal until a file changes."""

    folder: Path
    stamps: tuple[tuple[Path, int, int], ...]  # relative path, size and time


def listing(problem: Problem, folder: Path) -> Listing:
    found: dict[Path, os.stat_result] = {}
    wanted = [Path(f"{problem.name}.pt"), *_named_in(problem.source, Path())]
    while wanted:
        path = wanted.pop()
        if path in found or path.is_absolute() or any(part.startswith(".") for part in path.parts):
            continue  # that covers `..`, and `.env` with its keys
        with suppress(OSError, ValueError, SyntaxError):  # most strings are no paths, and a node reports bad code
            if (folder / path).is_file():
                found[path] = (folder / path).stat()
                if path.suffix == ".py":
                    wanted += _named_in(decode((folder / path).read_bytes()), path.parent)
    if (size := sum(status.st_size for status in found.values())) > _MOST_BYTES:
        raise ProblemError(
            f"The files of problem {problem.name} take {size / GIB:.1f} GiB, and a cluster is sent at most "
            f"{_MOST_BYTES // GIB}. Put them on every node and use absolute paths, or run without --ray."
        )
    return Listing(folder, tuple(sorted((path, it.st_size, it.st_mtime_ns) for path, it in found.items())))


def read(listing: Listing) -> Files:
    try:
        return {str(path): (listing.folder / path).read_bytes() for path, *_ in listing.stamps}
    except OSError as error:
        raise ProblemError(f"Can't read {error.filename}: {error.strerror}.") from None


def key_of(files: Files) -> str:
    hashes = [(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:32]


@contextmanager
def unpacked(key: str, fetch: Callable[[], Files]) -> Iterator[Path]:
    """The folder on this node that holds the files. It lies in the cache, which candidates cannot read."""
    entry = Entry(cache_root() / "parcels" / key)

    def fill() -> None:
        for name, content in fetch().items():
            (entry.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (entry.folder / name).write_bytes(content)

    try:
        lock = entry.share(fill)
    except OSError as error:
        raise MachineError(f"Can't put the problem's files in {entry.folder}: {error.strerror}.") from None
    with lock:
        yield entry.folder


def _named_in(code: str, package: Path) -> Iterator[Path]:
    """Every path that the code's imports and strings could stand for."""
    yield from map(Path, imported_files(code, PurePosixPath(package)))
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from (Path(node.value), package / node.value)
