"""Landlock's first version (Linux 5.13 to 5.18, as in Ubuntu 22.04) forbids every rename between two folders.

Triton and torch.compile fill their caches that way, so there a file is copied to its new folder and renamed inside it.
"""

import errno
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


def allow_renames_between_folders() -> None:
    os.rename, os.replace = _copying(os.rename), _copying(os.replace)


def _copying(rename: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rename)
    def move(src: Any, dst: Any, **descriptors: Any) -> None:
        try:
            rename(src, dst, **descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV or descriptors:
                raise
            source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
            draft = target.with_name(f".{os.urandom(6).hex()}.tmp")
            _copy(source, draft)
            rename(draft, target)
            if source.is_dir() and not source.is_symlink():
                shutil.rmtree(source)
            else:
                source.unlink()

    return move


def _copy(source: Path, target: Path) -> None:
    """The sandbox ignores chmod, so a file gets its permissions as it is created."""
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            _copy(child, target / child.name)
    else:
        target.touch(source.stat().st_mode)
        shutil.copyfile(source, target)
