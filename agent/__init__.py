"""The application: command line, search loop, proposers, fuser and store. `optimize` and `evaluate` are its API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent.api import evaluate, optimize
    from agent.model.backend import replacements
    from agent.model.results import Optimized, PartResult

__all__ = ["Optimized", "PartResult", "evaluate", "optimize", "replacements"]

_MODULES = {
    "evaluate": "api",
    "optimize": "api",
    "Optimized": "model.results",
    "PartResult": "model.results",
    "replacements": "model.backend",
}


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that the command line starts at once and without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
