"""Renders prompts. The part that never changes comes first, so that providers can cache it."""

import difflib
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

from agent.search import examples
from agent.search.history import StoredAttempt, idea_of
from agent.search.languages import offered
from agent.search.moves import Move, loses
from agent.search.observations import observations, reading_of
from agent.search.session import Session
from agent.search.tools import closer_look
from agent.store import bundled
from agent.store.runs import Attempt, fastest, runs_of
from evaluator.device.architectures import Architecture
from evaluator.executors.local import as_run_on
from evaluator.source.axes import axes_of, describe_size

_CHARACTERS_A_TOKEN = 3.3  # code is denser in tokens than prose
_RECIPES_SHOWN, _RUNS_LEARNED_FROM = 3, 50
# What is left out first when a prompt is too long.
_OPTIONAL = (
    "similar",
    "tensor_cores",
    "recipes",
    "older_attempts",
    "lessons",
    "profile",
    "example",
    "best_source",
    "parent_source",
)


def tokens_in(text: str) -> int:
    return round(len(text) / _CHARACTERS_A_TOKEN)


@dataclass(frozen=True)
class Note:
    """A recipe or a lesson. Its first line says when it applies: `<!-- BACKENDS: PATTERN -->`."""

    backends: list[str]
    pattern: str
    text: str


def notes_in(folder: str, languages: list[str]) -> list[Note]:
    notes = []
    for path in sorted((bundled.PROMPTS / folder).glob("*.md")):
        first, text = path.read_text(encoding="utf-8").split("\n", 1)
        backends, pattern = first.removeprefix("<!-- ").removesuffix(" -->").split(": ", 1)
        notes.append(Note(backends.split(", "), pattern, text.strip()))
    return [note for note in notes if set(languages) & set(note.backends)]


def fenced(text: str, language: str = "python") -> str:
    """A fence longer than any inside the text, so that the text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def changed_lines(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=0)
    return "\n".join(line for line in list(lines)[2:] if not line.startswith("@@"))


class Prompter:
    """Writes the prompts for one session, each within a budget of tokens."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._languages = offered(session)
        self._backends = [language.name for language in self._languages]
        self.budget = session.options.prompt_tokens
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(bundled.PROMPTS),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.filters |= {"fenced": fenced, "size": describe_size, "ms": lambda value: f"{value:.3g} ms"}
        helpers = (changed_lines, idea_of, loses, observations, reading_of)
        self._environment.globals |= {helper.__name__: helper for helper in helpers}

    def render(self, move: Move, attempts: list[Attempt]) -> str:
        """The fullest prompt that fits the budget, or else the shortest."""
        template = self._environment.get_template("prompt.md.jinja")
        parent = move.parent
        # These are kept in the attempt's folder, and a solution's folder is not ours to write in.
        measured = None if isinstance(parent, StoredAttempt) else parent
        values = self._stable | {
            "move": move,
            "attempts": attempts,
            "numbers": {attempt.id: number for number, attempt in enumerate(attempts, 1)},
            "best": fastest(attempts),
            "look": closer_look(self._session, measured) if measured else {},
        }
        for dropped in range(len(_OPTIONAL) + 1):
            prompt = template.render(values, shown=_OPTIONAL[dropped:])
            if tokens_in(prompt) <= self.budget:
                break
        return re.sub(r"\n{3,}(?=#)", "\n\n", prompt).strip() + "\n"

    @cached_property
    def _stable(self) -> dict[str, Any]:
        session = self._session
        notes = notes_in("recipes/backward" if session.settings.backward else "recipes", self._backends)
        recipes = [note.text for note in notes if re.search(note.pattern, session.problem.text)]
        return {
            "problem": session.problem,
            "axes": axes_of(session.problem.source) if session.settings.protocol == "strict" else {},
            "description": session.description,
            "machine": session.machine,
            "architecture": Architecture.of(session.machine.architecture),
            "settings": as_run_on(session.machine, session.settings),
            "languages": [language.title for language in self._languages],
            "backends": self._backends,
            "example": examples.worked_example(session),
            "tensor_core_example": examples.tensor_core_example(session),
            "recipes": recipes[:_RECIPES_SHOWN],
            "lessons": self._lessons(),
            "similar": examples.similar_solution(session),
        }

    def _lessons(self) -> list[str]:
        """For the kinds of failure that this workspace has seen more than once."""
        runs = runs_of(self._session.options.workspace, latest=_RUNS_LEARNED_FROM)
        reasons = [a.verdict.reason for run in runs for a in run.attempts if a.verdict and not a.repeats]
        notes = notes_in("lessons", self._backends)
        seen = Counter(note.text for note in notes for reason in reasons if re.search(note.pattern, reason))
        return [text for text, count in seen.most_common(4) if count > 1]
