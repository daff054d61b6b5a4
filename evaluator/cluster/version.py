"""Tells whether two machines have the same fusewright."""

from functools import cache

from evaluator.process.access import PACKAGE
from evaluator.text import digest

_RUN_ON_NODES = (PACKAGE, PACKAGE.parent / "agent" / "fuser")
_CODE = (".py", ".jinja", ".h")


@cache
def version() -> str:
    """A hash of the code, since two checkouts of one release can differ."""
    files = sorted(path for folder in _RUN_ON_NODES for path in folder.rglob("*") if path.suffix in _CODE)
    return digest("".join(path.read_text(encoding="utf-8") for path in files))
