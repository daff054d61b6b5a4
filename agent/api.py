"""fusewright from Python. Workers are separate programs, so a script needs no `__main__` guard, and notebooks work."""

import atexit
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.options import Options, load_options
from agent.report.console import tell
from agent.search.session import Session, candidate_in
from agent.search.venues import open_venue
from agent.store import catalogue
from evaluator import Problem, UsageError, Venue, Verdict
from evaluator.limits import REPLY_BYTES
from evaluator.settings import Precision

if TYPE_CHECKING:
    from torch import nn

    from agent.model.results import Optimized

_SESSIONS_KEPT = 64
_FROM_THE_MODEL = ("precision", "mode", "protocol", "set", "axis")


def optimize(
    model: "nn.Module | Callable[..., Any]",
    example_inputs: Any,
    *,
    keyword_inputs: Mapping[str, Any] | None = None,
    extra_examples: Sequence[Any] = (),
    frozen: bool | None = None,
    llm: str | None = None,
    base_url: str | None = None,
    command: str | None = None,
    workspace: str | os.PathLike[str] = ".",
    max_minutes: float | None = None,
    max_parts: int = 8,
    progress: Callable[[str], None] | None = tell,
    **options: Any,
) -> "Optimized":
    """Put verified kernels into a copy of the model, where they make the whole of it faster.

    `example_inputs` are forward()'s arguments: a tensor, a tuple, or a dictionary of keywords. The kernels are for
    their shapes, and for the range of each size that differs in `extra_examples`. With `frozen`, kernels may keep what
    they derive from the weights. Without `llm` or `command`, the fuser works alone. `options` are those of
    `fusewright run`, such as `turns=2`. docs/optimize.md has the rest.
    """
    from agent.model import optimizing
    from agent.model.progress import Progress
    from agent.model.subject import Subject

    if fixed := next((name for name in _FROM_THE_MODEL if name in options), None):
        raise UsageError(
            f"optimize() takes no `{fixed}`. It follows the model's types, torch's TF32 flags and the examples' sizes."
        )
    if max_parts < 1:
        raise UsageError(f"max_parts is {max_parts}. It must be at least 1.")
    subject = Subject(model, example_inputs, keyword_inputs, extra_examples)
    named = {"model": llm, "base_url": base_url, "command": command, "workspace": workspace, "max_minutes": max_minutes}
    given = {"device": str(subject.device), "frozen": frozen, **options, **named}
    chosen = _options(given | {"protocol": "strict", "hide_values": True})
    return optimizing.optimize(subject, chosen, max_parts, Progress(progress or (lambda _: None), chosen.max_minutes))


def evaluate(
    problem: str | os.PathLike[str] | Problem,
    source: str,
    *,
    device: str | None = None,
    precision: Precision | None = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Verdict:
    """Judge a candidate, and store nothing. A wrong one gives a verdict, never an exception.

    `problem` is a problem's name, a file, or a file's text. `source` is Python or a model's whole reply. `options` are
    those of `fusewright eval`, such as `backward=True`. Workers stay warm between calls, and calls from several threads
    overlap.
    """
    if not isinstance(source, str):
        raise UsageError(f"The source must be text, not a {type(source).__name__}. Read a file with read_text().")
    given = {**options, "device": device, "precision": precision}
    if isinstance(problem, str) and "\n" in problem:
        problem = Problem.of_text(problem)
    if isinstance(problem, Problem):
        listed = catalogue.listing(problem)
    else:
        listed = catalogue.load(os.fspath(problem), _options(given).workspace)
    chosen = _options(given, listed.defaults)
    problem = listed.problem.with_overrides({**chosen.overrides, **(overrides or {})})
    session = _warm().session(problem, chosen, resize=not listed.keeps_sizes)
    return next(session.evaluate([candidate_in(source[: REPLY_BYTES + 1])]))


def _options(given: dict[str, Any], defaults: dict[str, Any] | None = None) -> Options:
    return load_options((defaults or {}) | {name: value for name, value in given.items() if value is not None})


class _Warm:
    """The venues and sessions of one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._venues: dict[tuple[str | None, Path], Venue] = {}
        self._sessions: dict[str, Session] = {}

    def session(self, problem: Problem, options: Options, resize: bool) -> Session:
        place, key = (options.ray, options.workspace.resolve()), repr((problem, options, resize))
        with self._lock:
            if place not in self._venues:
                self._venues[place] = open_venue(options)
            if key not in self._sessions:
                self._sessions[key] = Session(self._venues[place], problem, options, resize)
                if len(self._sessions) > _SESSIONS_KEPT:
                    del self._sessions[next(iter(self._sessions))]
            return self._sessions[key]

    def close(self) -> None:
        for venue in self._venues.values():
            venue.close()


_by_process: dict[int, _Warm] = {}  # a forked child must neither use nor close its parent's workers


def _warm() -> _Warm:
    return _by_process.setdefault(os.getpid(), _Warm())


atexit.register(lambda: _warm().close())
