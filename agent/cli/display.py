"""Shows a run's events: live on a terminal, as plain lines when piped, or as JSON."""

import sys
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from agent.cli.terminal import describe, printable, say, say_json, tell
from agent.proposers.base import Usage
from agent.results import result_line
from agent.store.events import Activity, Event, Note, Settled
from agent.store.runs import Attempt, Run, fastest


class Display:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._strands: dict[str, Spinner] = {}
        self._live = (
            Live(console=Console(soft_wrap=True), transient=True) if sys.stdout.isatty() and not as_json else None
        )

    def __enter__(self) -> "Display":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, run: Run, event: Event) -> None:
        if isinstance(event, Activity):
            self._show_activity(run, event)
        elif isinstance(event, Note):
            tell(event.text)
        elif isinstance(event, Settled) and self._as_json:
            say_json(attempt_line(run, run.attempt(event.number)))
        elif isinstance(event, Settled):
            say(attempt_text(run, event.number))

    def _show_activity(self, run: Run, event: Activity) -> None:
        if self._live is None:
            if event.text.startswith("trying again"):
                tell(f"{event.strand}: {event.text}")
            return
        self._strands.setdefault(event.strand, Spinner("dots")).update(
            text=Text(printable(f"{event.strand}: {event.text}"))
        )
        if not event.text:
            del self._strands[event.strand]
        best = fastest(run.attempts)
        totals = [f"best so far {best.time_ms:.4g} ms" if best else "", usage_text(run.usage)]
        self._live.update(Group(*self._strands.values(), Text(", ".join(filter(None, totals)), style="dim")))


def attempt_line(run: Run, attempt: Attempt) -> dict[str, Any]:
    assert attempt.verdict and attempt.settled
    origin = {
        "author": attempt.origin.author,
        "attempt": attempt.id,
        "parent": attempt.origin.parent,
        "turn": attempt.turn,
    }
    return result_line(run.header.contest, attempt.verdict, attempt.path, **origin, stored=attempt.settled.stored)


def attempt_text(run: Run, number: int) -> str:
    attempt = run.attempt(number)
    origin, settled = attempt.origin, attempt.settled
    who = ", ".join(filter(None, [origin.author, origin.approach, usage_text(origin.usage)]))
    lines = [f"#{number} ({who}) {describe(attempt.verdict) if attempt.verdict else 'not judged yet'}"]
    if settled and (settled.stored or settled.remark):
        lines.append(f"stored as {settled.stored}" if settled.stored else settled.remark)
    return "\n    ".join(lines)


def usage_text(usage: Usage) -> str:
    return ", ".join(
        [f"{usage.tokens:,} tokens"] * bool(usage.tokens) + [f"cost {usage.cost or 0:.4g}"] * (usage.cost is not None)
    )
