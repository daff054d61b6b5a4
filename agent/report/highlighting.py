"""Source as highlighted lines, and the difference between two sources."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from html import escape
from itertools import groupby
from typing import Any, ClassVar

from markupsafe import Markup
from pygments.lexer import inherit
from pygments.lexers.c_like import CudaLexer
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from agent.report.formatting import printable

# Pygments takes some seconds for each megabyte, and difflib's time can grow with the square of the lines.
_HIGHLIGHTED_IN_ALL = 3_000_000
_HIGHLIGHTED_IN_ONE = 100_000
_HIGHLIGHTED_IN_A_LINE = 1000
_COMPARED_LINES = 5000

_LONG_STRING = r"""(?s)(?P<opening> *[rRfF]{0,2}(?P<quotes>"{3}|'{3}))(?P<body>.*?)(?P<closing>(?P=quotes))"""
_NATIVE = re.compile(r'#(include|define|pragma)\b|\b__(global|device)__\b|extern "C"|\b(torch|at)::')
_CLASSES = [
    (Comment.Preproc, "k"),
    (Comment.PreprocFile, "s"),
    (Comment, "c"),
    (Keyword.Type, "t"),
    (Keyword, "k"),
    (Operator.Word, "k"),
    (String, "s"),
    (Number, "n"),
    (Name.Builtin, "t"),
    (Name.Function, "f"),
    (Name.Class, "f"),
    (Name.Decorator, "f"),
]


def _long_string(_: object, found: re.Match[str]) -> Iterator[tuple[int, Any, str]]:
    opening, body, closing = found.group("opening", "body", "closing")
    yield 0, String, opening
    yield from CudaLexer().get_tokens_unprocessed(body) if _NATIVE.search(body) else [(0, String, body)]
    yield 0, String, closing


class _KernelLexer(PythonLexer):
    """Python, with C++ or CUDA in its triple-quoted strings."""

    tokens: ClassVar = {"root": [(_LONG_STRING, _long_string), inherit]}


@dataclass(frozen=True)
class Change:
    kind: str  # same, removed or added
    number: int  # in the old source if it is removed, and otherwise in the new
    line: Markup


@dataclass(frozen=True)
class Diff:
    hunks: list[list[Change]]

    def count(self, kind: str) -> int:
        return sum(change.kind == kind for hunk in self.hunks for change in hunk)


class Highlighter:
    """Highlights the sources that are asked for first, and leaves the rest of a very large workspace plain."""

    def __init__(self) -> None:
        self._highlighted: dict[str, list[str]] = {}
        self._characters_left = _HIGHLIGHTED_IN_ALL

    def listing(self, source: str) -> Markup:
        return Markup("".join(f"<span>{line}\n</span>" for line in self._lines(source)))

    def diff(self, old: str, new: str) -> Diff | None:
        """None where they are too long to compare."""
        before, after = _split(old), _split(new)
        if max(len(before), len(after)) > _COMPARED_LINES:
            return None
        old_lines, new_lines = self._lines(old), self._lines(new)

        def changes(tag: str, old_start: int, old_end: int, new_start: int, new_end: int) -> Iterator[Change]:
            if tag != "equal":
                yield from (Change("removed", i + 1, Markup(old_lines[i])) for i in range(old_start, old_end))
            kind = "same" if tag == "equal" else "added"
            yield from (Change(kind, i + 1, Markup(new_lines[i])) for i in range(new_start, new_end))

        groups = SequenceMatcher(None, before, after).get_grouped_opcodes()
        return Diff([[change for opcode in group for change in changes(*opcode)] for group in groups])

    def _lines(self, source: str) -> list[str]:
        """As HTML."""
        if source not in self._highlighted:
            too_large = len(source) > min(self._characters_left, _HIGHLIGHTED_IN_ONE)
            if too_large or max(map(len, _split(source))) > _HIGHLIGHTED_IN_A_LINE:
                return _split(escape(printable(source)))
            self._characters_left -= len(source)
            self._highlighted[source] = _highlight(source)
        return self._highlighted[source]


def _split(source: str) -> list[str]:
    """At line feeds alone, as Python's own line numbers go."""
    return source.removesuffix("\n").split("\n")


def _highlight(source: str) -> list[str]:
    pieces = []
    for name, tokens in groupby(_KernelLexer().get_tokens_unprocessed(source), lambda token: _class_of(token[1])):
        parts = escape(printable("".join(text for *_, text in tokens))).split("\n")
        pieces.append("\n".join(f'<i class="{name}">{part}</i>' if name and part else part for part in parts))
    return _split("".join(pieces))


@cache
def _class_of(kind: Any) -> str:
    return next((name for family, name in _CLASSES if kind in family), "")
