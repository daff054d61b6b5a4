"""Tells how a suite is going, and how it went."""

from collections import Counter
from datetime import timedelta
from pathlib import Path

from agent.cli.display import Display, conclusion, heading, summary_lines, usage_text
from agent.search.session import Session
from agent.search.suite import SuiteSearch
from agent.store.events import Event, Settled
from agent.store.runs import Run, fastest
from agent.store.suites import Member
from evaluator import FusewrightError


class SuiteDisplay:
    def __init__(self, display: Display, search: SuiteSearch, mixed: bool) -> None:
        """`mixed`: several problems are worked on at a time, so each line has to say which it is about."""
        self._display, self._search, self._mixed = display, search, mixed
        paths = [member.problem for member in search.suite.members]
        self._numbers = {path: f"[{number}/{len(paths)}]" for number, path in enumerate(paths, 1)}
        sharing = Counter(Path(path).stem for path in paths)
        self._names = {path: Path(path).stem if sharing[Path(path).stem] == 1 else path for path in paths}
        self._done = {member.problem for member in search.suite.members if member.state == "finished"}

    def introduce(self, resume_command: str) -> None:
        finished = f", {len(self._done)} finished before" if self._done else ""
        self._display.say(f"A suite of {len(self._names)} problems{finished}. If it is stopped: {resume_command}")
        self._show_progress(aloud=False)

    def began(self, member: Member) -> None:
        self._display.say(("" if self._mixed else "\n") + self._title(member))
        self._display.doing(self._label(member), "problem", "preparing")

    def prepared(self, member: Member, session: Session) -> None:
        self._display.say(self._label(member) + heading(session))
        self._display.idle(self._label(member))

    def happened(self, member: Member, run: Run, event: Event) -> None:
        self._display(run, event, self._label(member))
        if isinstance(event, Settled):
            self._show_progress(aloud=False)

    def ended(self, member: Member, outcome: str | FusewrightError) -> None:
        label = self._label(member)
        if isinstance(outcome, FusewrightError):
            self._display.tell(f"{label}Error: {outcome}")
        elif run := self._search.runs[member.problem]:
            self._display.say("\n".join(label + line for line in conclusion(run, outcome)))
        self._done.add(member.problem)
        self._display.idle(label)
        self._show_progress(aloud=True)

    def sum_up(self, resume_command: str) -> None:
        search, summary = self._search, self._search.summary()
        failures = [f"    {self._title(m)}: {self._why_not(m)}" for m in search.suite.members if not search.best(m)]
        lines = ["", *summary_lines(summary), *(["Without a verified kernel:", *failures] if failures else [])]
        self._display.result({"summary": summary}, "\n".join([*lines, f"Spent: {self._spent()}."]))
        if summary["unfinished"]:
            self._display.tell(
                f"Unfinished problems: {summary['unfinished']}, because {' and '.join(search.budget.limits_reached())}."
                f" To carry on, add a higher limit to: {resume_command}"
            )
        elif summary["errors"]:
            self._display.tell(f"To try the problems with errors again: {resume_command}")

    def _why_not(self, member: Member) -> str:
        if error := self._search.errors.get(member.problem):
            return str(error).partition("\n")[0]
        if member.state == "finished":
            return "nothing was verified"
        return "unfinished" if member.run else "not started"

    def _show_progress(self, aloud: bool) -> None:
        verified = sum(bool(run and fastest(run.attempts)) for run in self._search.runs.values())
        self._display.progress(len(self._done), len(self._names), f"{verified} verified, {self._spent()}", aloud)

    def _spent(self) -> str:
        time = str(timedelta(seconds=round(self._search.budget.seconds)))
        return ", ".join(filter(None, [time, usage_text(self._search.usage)]))

    def _title(self, member: Member) -> str:
        return f"{self._numbers[member.problem]} {self._names[member.problem]}"

    def _label(self, member: Member) -> str:
        return f"{self._numbers[member.problem]} " if self._mixed else ""
