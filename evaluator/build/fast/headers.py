"""Keeps what fast builds share in the cache: one folder for each toolchain and set of flags."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evaluator.build.cache import Entry, folder_for
from evaluator.build.fast import precompiled
from evaluator.build.fast.flags import likely_flags
from evaluator.build.fast.slimming import INCLUDE
from evaluator.facts import Machine


def applies_to(source: str) -> bool:
    return "load_inline" in source


@contextmanager
def shared_headers(source: str, machine: Machine, run_job: Callable[..., object]) -> Iterator[Path]:
    """Hold the folder to give to `hook.install`. The first to ask for it makes it."""
    flags = likely_flags(source)
    recipe = [path.read_text() for path in (*sorted(INCLUDE.glob("slim/*")), Path(precompiled.__file__))]
    entry = Entry(folder_for("headers", machine, f"{flags}{recipe}{sys.prefix}"))
    with entry.share(lambda: run_job("evaluator.build.fast.precompiled:make", folder=entry.folder, flags=flags)):
        yield entry.folder
