"""Tells whether two machines have the same fusewright."""

from functools import cache

from evaluator.process.access import PACKAGE
from evaluator.text import digest

_AGENT = PACKAGE.parent / "agent"  # its jobs run on nodes too
_DATA = _AGENT / "data"  # which only a wheel has
_CODE = (".py", ".jinja", ".h")


@cache
def version() -> str:
    """A hash of the code, since two checkouts of one release can differ."""
    files = sorted(path for folder in (PACKAGE, _AGENT) for path in folder.rglob("*") if path.suffix in _CODE)
    return digest("".join(path.read_text(encoding="utf-8") for path in files if _DATA not in path.parents))
