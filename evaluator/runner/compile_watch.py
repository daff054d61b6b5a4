"""Notices when a candidate compiles, which it may do at import, in its constructor or in any call."""

import functools
import os
import pkgutil
import subprocess
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch._dynamo import callback_handler

from evaluator.languages import LANGUAGES, Language

_COMPILERS = {name for language in LANGUAGES.values() for name in language.compilers}


class CompileWatch:
    """Calls `report` when the first of the compilations under way starts, and when the last one ends."""

    def __init__(self, report: Callable[[bool], None]) -> None:
        self._report, self._pid = report, os.getpid()
        self._running: set[Hashable] = set()
        self._lock = threading.RLock()
        callback_handler.register_start_callback(lambda _: self._note("torch.compile", True))
        callback_handler.register_end_callback(lambda _: self._note("torch.compile", False))
        for method in ("wait", "communicate"):
            self._wrap(subprocess.Popen, method, _is_running_compiler)

    def add(self, language: Language) -> None:
        """A package that is missing, or has moved its compiler, goes unwatched. That only costs time."""
        with suppress(ImportError):
            if language.watch:
                language.watch(functools.partial(self._note, language.watch))
        for name in language.compile_methods:
            owner, _, method = name.rpartition(".")
            with suppress(ImportError, AttributeError):
                self._wrap(pkgutil.resolve_name(owner), method, lambda *_: True)

    def _wrap(self, owner: Any, method: str, applies: Callable[..., bool]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not applies(*args):
                return original(*args, **kwargs)
            self._note(key := object(), True)
            try:
                return original(*args, **kwargs)
            finally:
                self._note(key, False)

        setattr(owner, method, watched)

    def _note(self, key: Hashable, compiling: bool) -> None:
        if os.getpid() != self._pid:  # a forked child must not speak on its parent's channel
            return
        with self._lock:
            before = bool(self._running)
            self._running = self._running | {key} if compiling else self._running - {key}
            if before != bool(self._running):
                self._report(not before)


def _is_running_compiler(process: Any, *_: Any) -> bool:
    command = process.args[0] if isinstance(process.args, list | tuple) else process.args
    program = next(iter(os.fsdecode(command).split()), "")
    return process.returncode is None and Path(program).name in _COMPILERS
