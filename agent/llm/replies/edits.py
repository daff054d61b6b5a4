"""A reply may edit the source that its prompt showed, with SEARCH/REPLACE blocks or a unified diff.

An edit applies only where its lines occur exactly once, so a guess never changes the wrong place. A reply that also
holds a whole `ModelNew` is not an edit: its diffs only explain.
"""

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass

from agent.llm.replies.blocks import Block
from agent.llm.replies.parser import extract
from evaluator.errors import Failure
from evaluator.limits import REPLY_BYTES
from evaluator.text import normalise

PARENT_FILE = "parent.py"  # beside a reply: the source that its edits apply to

_MARKERS = re.compile(r"^(<{5,9} ?SEARCH|```+diff|@@ -\d)", re.MULTILINE)
_START, _MIDDLE, _END = (re.compile(mark) for mark in (r"<{5,9} ?SEARCH\s*", r"={5,9}\s*", r">{5,9} ?REPLACE\s*"))
_REASONING = re.compile(r"</(?:think|thinking|thought|reasoning)>")
_MOST_EDITS = 200
_RETRY = "Nothing was changed. Copy the lines exactly from the source, or send the whole file."


@dataclass(frozen=True)
class Edit:
    """Whole lines to find, and those that take their place."""

    old: list[str]
    new: list[str]


def may_edit(reply: str) -> bool:
    return bool(_MARKERS.search(normalise(reply)))


def source_in(reply: str, cut_off: bool = False, parent: str | None = None) -> str:
    """The candidate's source, whether the reply holds it or edits `parent`. Raises a Failure that says why not."""
    if cut_off or len(reply) > REPLY_BYTES or not may_edit(reply) or Block(text := normalise(reply)).tree:
        return extract(reply, cut_off)
    edits, rest, complete = _split(_REASONING.split(text)[-1])
    if complete and not edits:
        return extract(reply)
    with suppress(Failure):
        return extract(rest)
    if not complete:
        raise Failure("no_code", f"Edit {len(edits) + 1} lacks its `=======` or `>>>>>>> REPLACE` line. {_RETRY}")
    if parent is None:
        raise Failure("no_code", "The reply is an edit, but there is no source to apply it to. Send the whole file.")
    if len(edits) > _MOST_EDITS:
        raise Failure("no_code", f"The reply has more than {_MOST_EDITS} edits. Send the whole file.")
    lines = parent.rstrip().split("\n")
    for number, edit in enumerate(edits, 1):
        start = _locate(edit.old, lines, f"Edit {number} of {len(edits)}")
        lines[start : start + len(edit.old)] = edit.new
    return "\n".join(lines).rstrip() + "\n"


def _split(answer: str) -> tuple[list[Edit], str, bool]:
    """The edits, the text around them, and whether the last edit is complete."""
    edits: list[Edit] = []
    rest: list[str] = []
    state, edit = "text", Edit([], [])
    for line in answer.rstrip("\n").split("\n"):
        if state == "old" and _MIDDLE.fullmatch(line):
            state = "new"
        elif state == "new" and _END.fullmatch(line):
            edits.append(edit)
            state = "text"
        elif state in ("old", "new"):
            if _START.fullmatch(line) or _END.fullmatch(line):
                break
            (edit.old if state == "old" else edit.new).append(line)
        elif _START.fullmatch(line):
            state, edit = "old", Edit([], [])
        elif line.startswith("@@"):
            state, edit = "hunk", Edit([], [])
            edits.append(edit)
        elif state == "hunk" and line[:1] in ("", " ", "-", "+"):
            if not line.startswith("+"):
                edit.old.append(line[1:])
            if not line.startswith("-"):
                edit.new.append(line[1:])
        else:
            state = "text"
            rest.append(line)
    return [_trimmed(edit) for edit in edits], "\n".join(rest) + "\n", state not in ("old", "new")


def _trimmed(edit: Edit) -> Edit:
    """Without the blank lines at the end of both sides, which may only separate the edit from what follows."""
    while len(edit.old) > 1 and edit.new and not edit.old[-1].strip() and not edit.new[-1].strip():
        del edit.old[-1], edit.new[-1]
    return edit


def _locate(old: list[str], lines: list[str], name: str) -> int:
    """Spaces at the ends of lines don't count."""
    wanted, present = [line.rstrip() for line in old], [line.rstrip() for line in lines]
    if not any(wanted):
        raise Failure("no_code", f"{name} has no lines to search for. To add code, search for a line next to it.")
    starts = [i for i, line in enumerate(present) if line == wanted[0] and present[i : i + len(wanted)] == wanted]
    if len(starts) > 1:
        places = ", ".join(str(start + 1) for start in starts[:8])
        raise Failure("no_code", f"{name} fits {len(starts)} places, at lines {places}. Search for more lines.")
    if not starts:
        raise Failure("no_code", f"{name} does not apply: {_mismatch(wanted, present)}\n{_RETRY}")
    return starts[0]


def _mismatch(wanted: list[str], present: list[str]) -> str:
    known = set(present)
    missing = next((line for line in wanted if line and line not in known), None)
    if missing is None:
        return "the source has each of its lines, but not one after another."
    nearest = difflib.get_close_matches(missing[:200], [line[:200] for line in present], n=1)
    return "\n".join(["the source has no line", missing[:200], *(["The nearest is", *nearest] if nearest else [])])
