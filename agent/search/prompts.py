"""Renders prompts. The part that never changes comes first, so that providers can cache it."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

from agent.search.moves import Move
from agent.search.session import Session
from agent.store import bundled
from agent.store.runs import Attempt, fastest, runs_of
from agent.store.solutions import Solution
from evaluator import UsageError
from evaluator.device.architectures import Architecture
from evaluator.executors.local import as_run_on
from evaluator.languages import LANGUAGES
from evaluator.source.axes import axes_of, describe_size

_CHARACTERS_A_TOKEN = 3.3  # code is denser in tokens than prose
_RECIPES_SHOWN, _RUNS_LEARNED_FROM = 3, 50
# What is left out first when a prompt is too long.
_OPTIONAL = ("similar", "recipes", "older_attempts", "lessons", "profile", "example", "best_source", "parent_source")


def tokens_in(text: str) -> int:
    return round(len(text) / _CHARACTERS_A_TOKEN)


@dataclass(frozen=True)
class Note:
    """A recipe or a lesson. Its first line says when it applies: `<!-- BACKENDS: PATTERN -->`."""

    backends: list[str]
    pattern: str
    text: str


def notes_in(folder: str, backend: str) -> list[Note]:
    notes = []
    for path in sorted((bundled.PROMPTS / folder).glob("*.md")):
        first, text = path.read_text(encoding="utf-8").split("\n", 1)
        backends, pattern = first.removeprefix("<!-- ").removesuffix(" -->").split(": ", 1)
        notes.append(Note(backends.split(", "), pattern, text.strip()))
    return [note for note in notes if backend in note.backends]


def fenced(text: str, language: str = "python") -> str:
    """A fence longer than any inside the text, so that the text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


class Prompter:
    """Writes the prompts for one session, each within a budget of tokens."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.budget = session.options.prompt_tokens
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(bundled.PROMPTS),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.filters |= {"fenced": fenced, "size": describe_size, "ms": lambda value: f"{value:.3g} ms"}

    def render(self, move: Move, attempts: list[Attempt]) -> str:
        """The fullest prompt that fits the budget, or else the shortest."""
        template = self._environment.get_template("prompt.md.jinja")
        best = fastest(attempts)
        values = self._stable | {
            "move": move,
            "attempts": attempts,
            "best": best,
            "stored": None if best else self._stored,
        }
        values["counters"] = self._session.counters(move.parent) if move.parent else {}
        for dropped in range(len(_OPTIONAL) + 1):
            prompt = template.render(values, shown=_OPTIONAL[dropped:])
            if tokens_in(prompt) <= self.budget:
                break
        return re.sub(r"\n{3,}(?=#)", "\n\n", prompt).strip() + "\n"

    @cached_property
    def _stable(self) -> dict[str, Any]:
        session = self._session
        recipes = [
            (len(re.findall(note.pattern, session.problem.text)), note.text)
            for note in notes_in("recipes", session.backend)
        ]
        example = bundled.PROMPTS / "examples" / f"{session.backend}_kernel.py"
        return {
            "problem": session.problem,
            "axes": axes_of(session.problem.source) if session.settings.protocol == "strict" else {},
            "description": session.description,
            "machine": session.machine,
            "architecture": Architecture.of(session.machine.architecture),
            "settings": as_run_on(session.machine, session.settings),
            "language": LANGUAGES[session.backend].title,
            "backend": session.backend,
            "example_problem": (bundled.PROMPTS / "examples" / "problem.py").read_text(encoding="utf-8"),
            "example": example.read_text(encoding="utf-8") if example.exists() else "",
            "recipes": [text for matches, text in recipes if matches][:_RECIPES_SHOWN],
            "lessons": self._lessons(),
            "similar": self._similar(),
        }

    @cached_property
    def _stored(self) -> Solution | None:
        """The best solution so far, as a start where no attempt is verified."""
        return next(filter(_is_intact, self._session.stored()), None)

    def _similar(self) -> Solution | None:
        """The solution to another problem that shares the most operators with this one."""
        session = self._session
        ours = _operators(session.problem.text)

        def likeness(text: str) -> float:
            theirs = _operators(text)
            return len(ours & theirs) / len(ours | theirs or {""})

        def suits(solution: Solution) -> bool:
            record = solution.record
            same_kind = (record.machine.device != "cpu") == session.settings.on_gpu
            return same_kind and record.contest.problem != session.problem.name and _is_intact(solution)

        return next(filter(suits, session.solutions.nearest(session.backend, likeness, at_least=0.3)), None)

    def _lessons(self) -> list[str]:
        """For the kinds of failure that this workspace has seen more than once."""
        runs = runs_of(self._session.options.workspace, latest=_RUNS_LEARNED_FROM)
        reasons = [a.verdict.reason for run in runs for a in run.attempts if a.verdict and not a.repeats]
        notes = notes_in("lessons", self._session.backend)
        seen = Counter(note.text for note in notes for reason in reasons if re.search(note.pattern, reason))
        return [text for text, count in seen.most_common(4) if count > 1]


def _is_intact(solution: Solution) -> bool:
    try:
        return bool(solution.source() and solution.problem())
    except UsageError:
        return False


def _operators(text: str) -> set[str]:
    names = re.findall(r"\b(?:nn|F|functional|torch|aten|x)\.(\w+)\(", text)
    return {name.lower().replace("_", "") for name in names} - {"rand", "randn", "parameter", "tensor", "ones", "zeros"}
