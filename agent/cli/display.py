"""Shows runs and their overall progress: live on a terminal, as plain lines when piped, or as JSON."""

import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.spinner import Spinner
from rich.text import Text

from agent.llm.proposers.base import Usage
from agent.report.attempts import attempt_line
from agent.report.console import say, say_json, tell
from agent.report.formatting import baseline_name, describe, printable
from agent.search.session import Session
from agent.store.events import Activity, Event, Note, Settled
from agent.store.outcomes import outcomes
from agent.store.results import SPEEDUP_CAP
from agent.store.runs import Run, fastest


class Display:
    """May be used from several threads at once. Once closed it is silent, as they may outlive it after Ctrl-C."""

    def __init__(self, as_json: bool, earlier_attempts: int = 0) -> None:
        """Attempts are numbered after `earlier_attempts`, since each `submit` is a run of its own."""
        self._as_json, self._earlier_attempts = as_json, earlier_attempts
        self._lock, self._closed = threading.RLock(), False
        self._strands: dict[tuple[str, str], Spinner] = {}
        self._footer: RenderableType = ""
        self._bar = Progress(BarColumn(20), TextColumn("{task.description}", markup=False))
        self._live = None
        if sys.stdout.isatty() and not as_json:
            self._live = Live(console=Console(soft_wrap=True), transient=True, redirect_stderr=sys.stderr.isatty())

    def __enter__(self) -> "Display":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            if self._live:
                self._live.stop()

    def __call__(self, run: Run, event: Event, label: str = "") -> None:
        """`label` starts each line, where the lines of several runs mix."""
        if isinstance(event, Activity):
            self._show_activity(run, event, label)
        elif isinstance(event, Note):
            self.tell(label + event.text)
        elif isinstance(event, Settled):
            text = attempt_text(run, event.number, self._earlier_attempts)
            self.result(attempt_line(run, run.attempt(event.number)), label + text)

    def result(self, line: dict[str, Any], text: str) -> None:
        if self._as_json:
            self._print(say_json, line)
        else:
            self._print(say, text)

    def say(self, text: str) -> None:
        """For people, so it gives way to JSON on standard output."""
        self._print(tell if self._as_json else say, text)

    def tell(self, text: str) -> None:
        self._print(tell, text)

    def doing(self, label: str, strand: str, text: str = "") -> None:
        """On a terminal, a line for a strand of work. It stays until it is given no text."""
        with self._lock:
            if text:
                spinner = self._strands.setdefault((label, strand), Spinner("dots"))
                spinner.update(text=Text(printable(f"{label}{strand}: {text}")))
            else:
                self._strands.pop((label, strand), None)
            self._redraw()

    def idle(self, label: str) -> None:
        """Remove the strands that an error has left behind."""
        with self._lock:
            self._strands = {key: spinner for key, spinner in self._strands.items() if key[0] != label}
            self._redraw()

    def progress(self, done: int, total: int, facts: str, aloud: bool = True) -> None:
        """A bar on a terminal. Elsewhere a line, if `aloud`."""
        text = f"{done} of {total} done, {facts}"
        with self._lock:
            task = self._bar.task_ids[0] if self._bar.tasks else self._bar.add_task(text)
            self._bar.update(task, completed=done, total=total, description=text)
            self._redraw()
        if aloud and not self._live:
            self.say(f"Progress: {text}")

    def _show_activity(self, run: Run, event: Activity, label: str) -> None:
        if self._live:
            best = fastest(run.attempts)
            totals = [f"best so far {best.time_ms:.4g} ms" if best else "", usage_text(run.usage)]
            self._footer = Text(", ".join(filter(None, totals)), style="dim")
            self.doing(label, event.strand, event.text)
        elif event.text.startswith("trying again"):
            self.tell(f"{label}{event.strand}: {event.text}")

    def _redraw(self) -> None:
        if self._live:
            self._live.update(Group(*self._strands.values(), self._bar if self._bar.tasks else self._footer))

    def _print(self, how: Callable[[Any], None], what: Any) -> None:
        with self._lock:
            if not self._closed:
                how(what)


def heading(session: Session) -> str:
    inputs = ", ".join(map(str, session.description.inputs))
    return f"{session.problem.name} on {session.machine.name}: {inputs}, precision {session.settings.precision}"


def conclusion(run: Run, reason: str) -> Iterator[str]:
    yield ", ".join(filter(None, [f"Stopped: {reason}", usage_text(run.usage)])) + f". The run is in {run.folder}"
    best = fastest(run.attempts)
    if best is None or best.verdict is None:
        advice = "" if any(a.turn for a in run.attempts) else " A model may do better: see --model and --command."
        yield f"Nothing was verified.{advice}"
        return
    yield f"Best: #{best.number} {describe(best.verdict)}"
    if unbeaten := [baseline_name(name) for name, outcome in outcomes(best.verdict).items() if outcome != "win"]:
        yield f"Nothing beat {' or '.join(unbeaten)}."


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """From what `summarise` gives."""
    share = f" ({summary['correctness']:.0%})" if summary["problems"] else ""
    yield f"{summary['verified']} of {summary['problems']} problems have a verified kernel{share}."
    if summary["constant"]:
        yield f"Left out below, for a constant output: {summary['constant']}."
    for name, scores in summary.items():
        if isinstance(scores, dict) and scores.get("geometric_mean"):
            shares = ", ".join(f"{key} {value:.0%}" for key, value in scores.items() if key.startswith("fast_"))
            yield f"Against {baseline_name(name)}: {shares}"
            yield (
                f"    geometric mean, each capped at {SPEEDUP_CAP}x: {scores['geometric_mean_all']:.2f}x with failures "
                f"as 1x, {scores['geometric_mean']:.2f}x of the verified ({scores['geometric_mean_uncapped']:.2f}x "
                "uncapped)"
            )


def attempt_text(run: Run, number: int, earlier_attempts: int = 0) -> str:
    attempt = run.attempt(number)
    origin, settled = attempt.origin, attempt.settled
    who = ", ".join(filter(None, [origin.author, origin.approach, usage_text(origin.usage)]))
    lines = [
        f"#{earlier_attempts + number} ({who}) {describe(attempt.verdict) if attempt.verdict else 'not judged yet'}"
    ]
    if settled and (settled.stored or settled.remark):
        lines.append(f"stored as {settled.stored}" if settled.stored else settled.remark)
    return "\n    ".join(lines)


def usage_text(usage: Usage) -> str:
    facts = [f"{usage.tokens:,} tokens"] if usage.tokens else []
    if usage.cost is not None:
        facts.append(f"cost {usage.cost:.4g}")
    return ", ".join(facts)
