"""The folder that all of a user's fusewright processes share."""

import os
from pathlib import Path

from evaluator.errors import MachineError

KINDS = ("builds", "headers", "parcels")  # the last holds the files of problems on a node of a cluster


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusewright"
    root = Path(os.environ.get("FUSEWRIGHT_CACHE") or default).absolute()
    try:
        for folder in (*KINDS, "locks"):
            (root / folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineError(
            f"Can't use the cache {root}: {error.strerror}. Set FUSEWRIGHT_CACHE to another folder."
        ) from None
    return root
