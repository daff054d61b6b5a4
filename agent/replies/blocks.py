"""Cuts a reply into blocks of Python, whether or not fences mark them."""

import ast
import re
import textwrap
from dataclasses import dataclass

from evaluator.source import parse

_FENCE = re.compile(r"(?P<before>.*?)(?P<mark>`{3,}|~{3,})[ \t]*(?P<language>[\w+#{.-][^`~]*)?")
_PYTHON = re.compile(r"\{?\.?(py|triton|torch)|$", re.IGNORECASE)
_STATEMENT = re.compile(
    r"(import \w|from [\w.]+ import |class \w+[(:]|(async )?def \w+\(|@\w|try:|[\w.,\[\]\"' ]{1,200}(: \w+)? ?[-+|]?= ?\S)"
    r"|(?P<doubtful>[\w.]+\(|(if|for|with|while|assert) |r?\"\"\"|r?''')"
)
_CONTINUES = re.compile(r"\s|$|[#)\]}]|(else|elif|except|finally)\b")
_UNFINISHED = ("unterminated triple-quoted", "was never closed", "unexpected EOF", "expected an indented block")
_MOST_PARSES = 20_000  # bounds the work on text that only looks like code


@dataclass(frozen=True)
class Block:
    text: str
    closed: bool  # by a fence, or by prose that follows: its author got to the end of it

    @property
    def tree(self) -> ast.Module | None:
        return None if syntax_error(self.text) else parse(self.text)

    @property
    def unfinished(self) -> bool:
        error = syntax_error(self.text)
        at_end = error is not None and (error.lineno or 0) >= len(self.text.rstrip().splitlines())
        return not self.closed and (at_end or _is_unfinished(error))


def syntax_error(text: str) -> SyntaxError | None:
    try:
        parse(text)
    except SyntaxError as error:
        return error
    return None


def blocks_of(text: str) -> list[Block]:
    scanner, blocks = _Scanner(), []
    parts = _fenced_parts(text)
    for number, (lines, language, closed) in enumerate(parts):
        code = _unindented(lines)
        if language is not None and not _PYTHON.match(language) and "ModelNew" not in code:
            continue
        if language is not None and code.strip() and not syntax_error(code):
            blocks.append(Block(code, closed))
        elif language is not None and closed and _STATEMENT.match(_first_statement(code)):
            blocks.append(Block(code, closed))  # the error is the model's, and it should hear of it
        else:
            blocks += scanner.runs(code, is_last=number == len(parts) - 1)
    return blocks


def _fenced_parts(text: str) -> list[tuple[list[str], str | None, bool]]:
    """Each part's lines, its language (None outside fences), and whether a fence closed it."""
    parts: list[tuple[list[str], str | None, bool]] = []
    lines: list[str] = []
    language, opening, quotes = None, "", 0
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line.rstrip()) if len(line) < 1000 and ("```" in line or "~~~" in line) else None
        in_string = language is not None and quotes % 2 and fence and line[0].isspace() and not opening[0].isspace()
        shorter = language is not None and fence and not fence["mark"].startswith(opening.strip())
        if (
            not fence
            or in_string
            or shorter
            or "`" in fence["before"][-1:]
            or fence["before"].lstrip().startswith(("#", "//"))
        ):
            lines.append(line)
            quotes += line.count('"""') + line.count("'''")
            continue
        closes = language is not None and not fence["language"]
        parts.append(([*lines, fence["before"]] if closes else lines, language, True))
        lines, quotes = [], 0
        language = None if closes else (fence["language"] or "").strip()
        opening = " " * line[0].isspace() + fence["mark"]
    return [*parts, (lines, language, False)]


def _unindented(lines: list[str]) -> str:
    """Take off the first line's indentation. Lines inside a string may have less."""
    first = next((line for line in lines if line.strip()), "")
    prefix = first[: len(first) - len(first.lstrip(" \t>"))]
    return "\n".join(line.removeprefix(prefix) if line.strip(" \t>") else "" for line in lines).strip("\n") + "\n"


def _first_statement(code: str) -> str:
    return next((line for line in code.splitlines() if line.strip() and not line.startswith("#")), "")


def _is_unfinished(error: SyntaxError | None) -> bool:
    return error is not None and any(sign in error.msg for sign in _UNFINISHED)


class _Scanner:
    """Finds the runs of top-level statements in text that mixes code and prose."""

    def __init__(self) -> None:
        self._parses_left = _MOST_PARSES

    def runs(self, text: str, is_last: bool) -> list[Block]:
        lines = text.rstrip("\n").split("\n")
        runs: list[Block] = []
        start = position = 0
        while position < len(lines):
            if (end := self._statement_end(lines, position)) is not None:
                position = end
                continue
            runs.append(Block("\n".join(lines[start:position]).strip("\n") + "\n", closed=True))
            start = next((i for i in range(position + 1, len(lines)) if lines[i][:1].strip()), len(lines))
            # Markdown's other kind of code block: indented lines under a line of prose.
            indented = textwrap.dedent("\n".join(lines[position + 1 : start])).strip("\n") + "\n"
            if _STATEMENT.match(_first_statement(indented)):
                runs.append(Block(indented, closed=start < len(lines) or not is_last))
            position = start
        runs.append(Block("\n".join(lines[start:]).strip("\n") + "\n", closed=not is_last))
        return [run for run in runs if _first_statement(run.text)]

    def _statement_end(self, lines: list[str], start: int) -> int | None:
        """None for prose. A statement with a syntax error counts if it starts as only code does."""
        if not lines[start].strip() or lines[start].startswith("#"):
            return start + 1
        if not (looks := _STATEMENT.match(lines[start])):
            return None
        ends = (i for i in range(start + 1, len(lines) + 1) if i == len(lines) or not _CONTINUES.match(lines[i]))
        for end in ends:
            self._parses_left -= 1 + (end - start) // 100
            if self._parses_left < 0:
                return None
            error = syntax_error("\n".join(lines[start:end]) + "\n")
            if error is None:
                return end
            decorates = (
                all(line.startswith(("@", " ", ")")) or not line for line in lines[start:end])
                and lines[start][0] == "@"
            )
            if end == len(lines) or not (_is_unfinished(error) or decorates):
                break
        sentence = re.match(r"\w+( \w+){2}", lines[start]) and not lines[start].startswith(
            ("from ", "import ", "async ")
        )
        return None if looks["doubtful"] or sentence else end
