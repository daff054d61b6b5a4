"""Cuts a reply into blocks of Python, whether or not fences mark them."""

import ast
import builtins
import re
import symtable
import warnings
from dataclasses import dataclass, field
from functools import cached_property

from evaluator.limits import SOURCE_BYTES
from evaluator.source.static import globals_read, parse

_FENCE = re.compile(r"(?P<before>((?!```|~~~).)*)(?P<mark>`{3,}|~{3,})(?P<gap>[ \t]*)(?P<info>[\w+#{.-][^`~]*)?")
_PYTHON = re.compile(r"\{?\.?(py|triton|torch)|$", re.IGNORECASE)
_STATEMENT = re.compile(
    r"import \w|from [\w.]+ import\b|class \w+[(:]|(async )?def \w+\(|@\w|try:"
    r"|[\w.,\[\]\"' ]{1,200}(: \w+)? ?[-+|]?= ?\S"
    r"|(?P<doubtful>[\w.]+\(|(if|for|with|while|assert) |r?\"\"\"|r?''')"
)
_SENTENCE = re.compile(r"(?!from |import |async )\w+( \w+){2}")
_CONTINUES = re.compile(r"\s|$|[#)\]}]|(else|elif|except|finally)\b")
_NEEDS_MORE = ("unterminated triple-quoted", "was never closed", "unexpected EOF", "expected an indented block")
# These bound the work on text that only looks like code. The answer comes last, so it is the start that is skipped.
_MOST_LINES, _MOST_PARTS, _MOST_PARSED = 100_000, 1000, SOURCE_BYTES


@dataclass
class Block:
    """A piece of a reply that is, or is meant to be, Python."""

    text: str
    closed: bool = True  # by a fence, or by prose that follows: its author got to the end of it
    fenced: bool = False

    @cached_property
    def _parsed(self) -> ast.Module | SyntaxError:
        try:
            return parse(self.text) if len(self.text) <= SOURCE_BYTES else SyntaxError("too large")
        except SyntaxError as error:
            return error

    @property
    def tree(self) -> ast.Module | None:
        return self._parsed if isinstance(self._parsed, ast.Module) else None

    @property
    def error(self) -> str:
        return self._parsed.msg if isinstance(self._parsed, SyntaxError) else ""

    @property
    def stops_short(self) -> bool:
        """Whether it ends in the middle of a statement, as opposed to having a mistake further up."""
        if not isinstance(error := self._parsed, SyntaxError) or not error.lineno:
            return False
        first, *later = [line for line in self.text.split("\n")[error.lineno - 1 :] if line.strip()] or [""]
        if "was never closed" in error.msg:
            return all(len(_margin(line)) > len(_margin(first)) for line in later)
        if "expected an indented block" in error.msg:
            return not later and (first.rstrip()[-1:] in ("", ":") or first.lstrip().startswith("#"))
        return "triple-quoted" in error.msg or not (later or self.text.endswith("\n"))


@dataclass
class _Part:
    """The lines inside a fence, or between two."""

    language: str | None = None  # None outside fences
    mark: str = ""
    lines: list[str] = field(default_factory=list)
    quotes: int = 0


@dataclass
class _ParseBudget:
    """How many more characters may be parsed."""

    left: int = _MOST_PARSED

    def spend(self, text: str) -> bool:
        allowed = self.left > 0
        self.left -= 100
        if len(text) <= SOURCE_BYTES:  # a longer text is never parsed
            self.left -= len(text)
        return allowed


def blocks_of(text: str) -> list[Block]:
    scanner, budget, blocks = _Scanner(), _ParseBudget(), list[Block]()
    parts = _parts(text.split("\n")[-_MOST_LINES:])[-_MOST_PARTS:]
    for part in reversed(parts):
        closed, fenced = part is not parts[-1], part.language is not None
        whole = Block(_unindented(part.lines), closed, fenced)
        if not _PYTHON.match(part.language or "") and "ModelNew" not in whole.text:
            continue
        if not budget.spend(whole.text):
            break
        if fenced and ((whole.tree and whole.tree.body) or (closed and _starts_as_code(whole))):
            blocks.append(whole)  # if it has an error, that is the model's, and it should hear of it
            continue
        runs = scanner.runs(whole)
        if not runs and part.language and not closed:
            runs = [whole]
        blocks += reversed(runs)
    return blocks[::-1]


def names_in(source: str) -> tuple[set[str], set[str]]:
    """The module-level names that the source defines, and those that it uses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = symtable.symtable(source[:SOURCE_BYTES], "candidate.py", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set(), set()
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return defined, globals_read(module) - set(dir(builtins))


def lines_of(statement: ast.stmt) -> range:
    """Counted from 0, with its decorators."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return range(first - 1, statement.end_lineno or first)


def statements_of(block: Block) -> list[str]:
    lines = block.text.split("\n")
    return ["\n".join(lines[i] for i in lines_of(statement)) for statement in block.tree.body] if block.tree else []


def _parts(lines: list[str]) -> list[_Part]:
    parts, budget = [_Part()], _ParseBudget()
    for number, line in enumerate(lines):
        part = parts[-1]
        fence = _FENCE.fullmatch(line.rstrip()) if len(line) < 300 and ("```" in line or "~~~" in line) else None
        if fence and part.language is not None and part.quotes % 2 and budget.left > 0:
            fence = None if _string_goes_on(part.lines, lines[number : number + 200], budget) else fence
        if not fence or not _is_boundary(fence, part):
            part.lines.append(line)
            part.quotes += line.count('"""') + line.count("'''")
        elif part.language is not None and (not fence["info"] or (fence["gap"] and not _PYTHON.match(fence["info"]))):
            part.lines.append(fence["before"])
            parts.append(_Part())
        else:
            parts.append(_Part((fence["info"] or "").strip(), fence["mark"]))
    return parts


def _is_boundary(fence: re.Match[str], part: _Part) -> bool:
    if fence["before"].lstrip().startswith(("#", "//")):
        return False
    return part.language in (None, "markdown", "md") or fence["mark"].startswith(part.mark)


def _string_goes_on(before: list[str], after: list[str], budget: _ParseBudget) -> bool:
    """Whether a fence is inside a string, and not the end of a block that left its string open."""
    end = next((i for i, line in enumerate(after, 1) if '"""' in line or "'''" in line), 0)
    block = Block(_unindented(before + after[:end]))
    return bool(budget.spend(block.text) and end and (block.tree or "was never closed" in block.error))


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t>"))]


def _unindented(lines: list[str]) -> str:
    """Take off the first line's indentation. Lines inside a string may have less."""
    prefix = _margin(next((line for line in lines if line.strip(" \t>")), ""))
    return "\n".join("" if line == prefix.rstrip() else line.removeprefix(prefix) for line in lines).lstrip("\n")


def _first_statement(code: str) -> str:
    return next((line for line in code.split("\n") if line.strip() and not line.startswith("#")), "")


def _starts_as_code(block: Block) -> bool:
    return bool(_STATEMENT.match(_first_statement(block.text)))


class _Scanner:
    """Finds the runs of top-level statements in text that mixes code and prose."""

    def __init__(self) -> None:
        self._budget = _ParseBudget()

    def runs(self, whole: Block) -> list[Block]:
        lines = whole.text.split("\n")
        runs: list[Block] = []
        start = position = 0

        def add(run: list[str], end: int) -> None:
            block = Block(_unindented(run), whole.closed or end < len(lines), whole.fenced)
            if _starts_as_code(block):
                runs.append(block)

        while position < len(lines):
            if (end := self._statement_end(lines, position)) is not None:
                position = end
                continue
            # In an open fence, a last line without a line end may be a statement that was cut short.
            add([*lines[start:position], ""], position + 1 if whole.fenced else position)
            start = next((i for i in range(position + 1, len(lines)) if lines[i][:1].strip()), len(lines))
            add(lines[position + 1 : start], start)  # Markdown's other kind of block: indented lines under prose
            position = start
        add(lines[start:], len(lines))
        return runs

    def _statement_end(self, lines: list[str], start: int) -> int | None:
        """None for prose. A statement with a syntax error counts if it starts as only code does."""
        if not lines[start].strip() or lines[start].startswith("#"):
            return start + 1
        if self._budget.left <= 0 or not (looks := _STATEMENT.match(lines[start])):
            return None
        ends = (i for i in range(start + 1, len(lines) + 1) if i == len(lines) or not _CONTINUES.match(lines[i]))
        for end in ends:
            statement = Block("\n".join(lines[start:end]) + "\n")
            if not self._budget.spend(statement.text):
                return None
            if statement.tree:
                return end
            decorates = all(line.startswith(("@", " ", ")")) or not line for line in lines[start:end])
            if not (decorates or any(sign in statement.error for sign in _NEEDS_MORE)):
                break
        return None if looks["doubtful"] or _SENTENCE.match(lines[start]) else end
