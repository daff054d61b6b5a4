"""What the author of a reply says about its kernel."""

import re

from evaluator.text import shorten

_CHARACTERS = 2000
_REASONING_ENDS = re.compile(r"</(?:think|thinking|thought|reasoning)>")
_FENCE = re.compile(r"[ \t>]*(```|~~~)")
_EDIT_MARK = re.compile(r"\s*(<{5,} ?SEARCH|>{5,} ?REPLACE)")
_DOCSTRING = re.compile(r'\s*r?"""(.*?)"""', re.DOTALL)


def summary_of(reply: str, source: str) -> str:
    """The reply's prose, without reasoning or code. If it has none, the docstring of the source that it gave."""
    code = {line.strip() for line in source.split("\n")} - {""}
    prose, in_fence, in_edit = [], False, False
    for line in _REASONING_ENDS.split(reply)[-1].split("\n"):
        if _EDIT_MARK.match(line):
            in_edit = not in_edit
        elif _FENCE.match(line):
            in_fence = not in_fence
        elif not (in_fence or in_edit) and line.strip() not in code:
            prose.append(line.rstrip())
    docstring = _DOCSTRING.match(source)
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip() or (docstring[1].strip() if docstring else "")
    return shorten(text, _CHARACTERS)
