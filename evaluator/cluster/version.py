"""Tells whether two machines have the same fusewright."""

import importlib.metadata
from contextlib import suppress
from functools import cache

from evaluator.process.access import PACKAGE
from evaluator.text import digest

_RUN_ON_NODES = (PACKAGE, PACKAGE.parent / "agent" / "fuser")


@cache
def version() -> str:
    """The release, and a hash of the code, since two checkouts of one release can differ."""
    files = sorted(path for folder in _RUN_ON_NODES for path in folder.rglob("*") if path.suffix in (".py", ".jinja"))
    code = digest("".join(path.read_text(encoding="utf-8") for path in files))[:8]
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"{importlib.metadata.version('fusewright')}+{code}"
    return code
