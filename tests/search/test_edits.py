"""Replies that edit their parent."""

import difflib

import pytest

from agent.llm.replies.edits import source_in
from evaluator.errors import Failure

PARENT = """import torch

BLOCK = 64


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x + 1
        x = x + 1
        return x * 2
"""
CHILD = PARENT.replace("64", "128").replace("x * 2", "x + x")


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


BOTH = edit("BLOCK = 64", "BLOCK = 128") + edit("        return x * 2  ", "        return x + x")
DIFF = "".join(difflib.unified_diff(PARENT.splitlines(True), CHILD.splitlines(True), "a/k.py", "b/k.py"))
SAME = {
    "bare": BOTH,
    "fenced, with prose": f"Idea: larger tiles.\n\n```python\n{BOTH}```\nThat is all.",
    "CRLF": BOTH.replace("\n", "\r\n"),
    "after a draft in reasoning": f"<think>\n{edit('import torch', 'import os')}</think>\n{BOTH}",
    "one upon another": edit("BLOCK = 64", "BLOCK = 96") + BOTH.replace("64", "96"),
    "a diff": f"```diff\n{DIFF}```\n",
    "a bare diff": DIFF + "\n",
    "a whole file that a diff explains": f"```python\n{CHILD}```\nI changed:\n```diff\n@@\n-nothing\n+this\n```\n",
}


@pytest.mark.parametrize("reply", SAME.values(), ids=SAME)
def test_an_edit_gives_the_whole_source(reply):
    assert source_in(reply, parent=PARENT) == CHILD


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (BOTH + edit("    return x + x", "pass"), "Edit 3 of 3 does not apply.*The nearest is\n        return x \\+ x"),
        (edit("        x = x + 1", "        x = x + 2"), "fits 2 places, at lines 8, 9"),
        (edit("import torch\nBLOCK = 64", ""), "not one after another"),
        (edit("", "import os"), "no lines to search for"),
        (BOTH.removesuffix(">>>>>>> REPLACE\n"), "Edit 2 lacks"),
        (BOTH.replace("=======\n", "", 1), "Edit 1 lacks"),
    ],
)
def test_an_edit_that_does_not_apply_says_why(reply, reason):
    with pytest.raises(Failure, match=f"(?s){reason}"):
        source_in(reply, parent=PARENT)


def test_an_edit_needs_a_parent_and_an_end():
    with pytest.raises(Failure, match="no source to apply it to"):
        source_in(BOTH)
    with pytest.raises(Failure, match="cut off"):
        source_in(BOTH, cut_off=True, parent=PARENT)


def test_a_source_file_may_quote_an_edit():
    source = f'"""\n{BOTH}"""\n{PARENT}'
    assert source_in(source, parent=CHILD) == source
