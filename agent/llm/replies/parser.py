"""Takes the final `ModelNew` from a reply, with whatever it needs from the reply's other blocks."""

import ast
import re

from agent.llm.replies.blocks import Block, blocks_of, names_in, statements_of
from agent.llm.replies.harness import HARNESS, without_harness
from evaluator.errors import Failure
from evaluator.limits import MIB, REPLY_BYTES, SOURCE_BYTES
from evaluator.text import normalise

_DEFINES = re.compile(
    r"^[ \t]*((class|def) +ModelNew\b|(\w+ *= *){0,3}ModelNew *(:[^=\n]*)?=[^=]|(from|import) .* as ModelNew\b)",
    re.MULTILINE,
)
_EXAMPLE = re.compile(r"^\w+ *= *ModelNew\(", re.MULTILINE)
_THOUGHT = r"(?:think|thinking|thought|reasoning)"
_CUT_OFF = "The reply is cut off before its code ends. Think less, or allow more tokens with --reply-tokens."
_GIVES_UP = re.compile(r"(?is).{0,100}\bI(['\u2019]m| am)? (give up|can['\u2019]?t|cannot|could not|unable)\b.{0,200}")
_DOUBT = re.compile(r"(?i)\b(wait|hmm+|wrong|instead|alternatively|let me (re|try|fix))")
_CLOSING_REMARK = 400  # characters of prose that may follow an answer before the reasoning's tag closes
_MOST_BORROWED = 100  # blocks and statements that a candidate takes from the rest of its reply


def extract(reply: str, cut_off: bool = False) -> str:
    """The candidate's source. Raises a Failure that says why there is none."""
    if len(reply) > REPLY_BYTES:
        raise Failure("rejected", f"The reply is larger than the limit of {REPLY_BYTES // MIB} MiB.")
    if cut_off:
        raise Failure("no_code", _CUT_OFF)
    text = normalise(reply)
    if Block(text).tree and _DEFINES.search(text):
        return text.rstrip() + "\n"  # a source file stays as it is, so that line numbers in errors hold
    reasoning, answer = _split_off_reasoning(text)
    blocks = _finished_blocks(answer)
    if not any(_is_a_model(block) for block in blocks) and not _GIVES_UP.fullmatch(answer.strip()):
        blocks = _answer_in(reasoning) or blocks
    defining = [block for block in blocks if _DEFINES.search(block.text)]
    if not defining and len(answer) > SOURCE_BYTES and "ModelNew" in answer:
        raise Failure("rejected", f"The source is larger than the limit of {SOURCE_BYTES // MIB} MiB.")
    if not defining:
        raise Failure("no_code", _why_no_code(text, answer, blocks))
    final = next((block for block in reversed(defining) if not _is_sketch(block)), defining[-1])
    return without_harness(_completed(final, blocks))


def _finished_blocks(text: str) -> list[Block]:
    """Raises if the text stops in the middle of a candidate."""
    blocks = blocks_of(text)
    if blocks and not blocks[-1].closed:
        blocks[-1] = _without_unfinished_harness(blocks[-1])
        if _is_cut_short(blocks[-1], blocks[:-1]):
            raise Failure("no_code", _CUT_OFF)
    return blocks


def _is_a_model(block: Block) -> bool:
    """Whether the block is an attempt at the candidate, even under another name, and not a quotation from it."""
    if _DEFINES.search(block.text):
        return not _is_sketch(block)
    return bool(re.search(r"^class \w+\([\w.]*Module\):", block.text, re.MULTILINE))


def _answer_in(reasoning: str) -> list[Block]:
    """The reasoning's blocks, if it ends with a finished candidate. Some models close the tag only after their answer.

    A candidate that is followed by more thought is a draft.
    """
    try:
        blocks = _finished_blocks(reasoning)
    except Failure:
        return []
    final = next((b for b in reversed(blocks) if _DEFINES.search(b.text) and not _is_sketch(b)), None)
    if final is None:
        return []
    rest = reasoning
    for block in reversed(blocks):  # cut out each block from the candidate on, which leaves the prose after it
        lines = [line.strip() for line in block.text.strip().split("\n")]
        end = rest.rfind(lines[-1]) + len(lines[-1])
        if block is final:
            rest = rest[end:]
            break
        rest = rest[: max(rest.rfind(lines[0], 0, end), 0)] + rest[end:]
    return blocks if len(rest.strip()) <= _CLOSING_REMARK and not _DOUBT.search(rest) else []


def _split_off_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, without its tags, and the answer."""
    ends = [0, *(tag.end() for tag in re.finditer(rf"</{_THOUGHT}>", text))]
    if len(ends) > 1:  # a tag in a string or a comment of the final code ends nothing
        whole = [block.text for block in blocks_of(text) if block.fenced and block.closed and block.tree]
        code = next((code for code in reversed(whole) if _DEFINES.search(code)), "")
        ends = ends[: len(ends) - len(re.findall(rf"</{_THOUGHT}>", code))]
    reasoning, answer = re.sub(rf"</?{_THOUGHT}>", "\n", text[: ends[-1]]), text[ends[-1] :]
    if re.search(rf"^[ \t]*<{_THOUGHT}>", answer, re.MULTILINE):
        raise Failure("no_code", _CUT_OFF)
    wrapped = re.search(r"<(answer|code|solution|python)>", answer)
    if wrapped and not _DEFINES.search(answer[: wrapped.start()]) and "ModelNew" in answer[wrapped.end() :]:
        return reasoning, re.sub(rf"</?{wrapped[1]}>", "\n", answer)
    return reasoning, answer


def _why_no_code(text: str, answer: str, blocks: list[Block]) -> str:
    if not text.strip():
        return "The reply is empty."
    if answer != text and _DEFINES.search(text):
        return "The reply has drafts in its reasoning, but no `ModelNew` in its answer."
    return "The code does not define `ModelNew`." if blocks else "The reply has no Python code."


def _without_unfinished_harness(last: Block) -> Block:
    """Small models write on after the candidate until their tokens run out."""
    if last.stops_short and (defines := _DEFINES.search(last.text)):
        harness = HARNESS.search(last.text, defines.end())
        if harness and not _DEFINES.search(last.text, harness.end()):
            return Block(last.text[: harness.start()])
        example = _EXAMPLE.search(last.text, defines.end())
        if example and not _DEFINES.search(last.text, example.end()):
            return Block(last.text[: example.start()])
    return last


def _is_cut_short(last: Block, earlier: list[Block]) -> bool:
    """Whether the reply stops in the middle of a candidate. An unfinished example of its use does no harm."""
    if last.closed:
        return False
    if not _DEFINES.search(last.text):
        if "ModelNew(" in last.text or HARNESS.match(last.text):
            return False
        draft = next((block for block in reversed(earlier) if _DEFINES.search(block.text)), None)
        if last.stops_short or draft is None:
            return last.stops_short
        defined, used = names_in(draft.text)
        completes_it = draft.fenced and names_in(last.text)[0] & (used - defined)
        return last.fenced and not completes_it
    if last.tree is None or not last.tree.body:
        return last.stops_short
    end = last.tree.body[-1]
    if not (isinstance(end, ast.ClassDef) and end.name == "ModelNew" and _is_plain_module(end)):
        return False
    forward = [node for node in end.body if isinstance(node, ast.FunctionDef) and node.name == "forward"]
    return not any(isinstance(node, ast.Return) and node.value for node in ast.walk(forward[-1] if forward else end))


def _is_sketch(block: Block) -> bool:
    """A quotation of the class with parts left out, as in an explanation after the answer."""
    classes = [
        node
        for node in ast.walk(block.tree or ast.Module([], []))
        if isinstance(node, ast.ClassDef) and node.name == "ModelNew"
    ]
    if not classes:
        return block.tree is None and bool(re.search(r"^[ \t]*\.\.\.[ \t]*$", block.text, re.MULTILINE))
    nodes = list(ast.walk(classes[-1]))
    elided = any(isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant) and n.value.value is ... for n in nodes)
    has_forward = any(isinstance(node, ast.FunctionDef) and node.name == "forward" for node in nodes)
    return elided or (not has_forward and _is_plain_module(classes[-1]))


def _is_plain_module(node: ast.ClassDef) -> bool:
    """So it has no forward() to inherit."""
    return any(isinstance(base, ast.Attribute) and base.attr == "Module" for base in node.bases)


def _completed(final: Block, blocks: list[Block]) -> str:
    """Add the blocks that define the names it lacks: the nearest before it, or else after it."""
    if final.tree is None:
        return final.text
    position = next(i for i, block in enumerate(blocks) if block is final)
    pool: list[tuple[tuple[int, int], str]] = []
    for i in [*reversed(range(position)), *range(position + 1, len(blocks))]:
        if blocks[i].tree is None:
            continue
        # From a draft or an example only single statements are taken, or the rest of it would run as well.
        is_draft_or_example = _DEFINES.search(blocks[i].text) or "ModelNew(" in blocks[i].text
        parts = statements_of(blocks[i]) if is_draft_or_example else [blocks[i].text]
        pool += reversed([((i, number), part) for number, part in enumerate(parts)])
    offers = {key: (part, *names_in(part)) for key, part in pool[: 10 * _MOST_BORROWED]}
    taken = {(position, 0): final.text}
    defined, used = names_in(final.text)
    while len(taken) <= _MOST_BORROWED:
        missing = used - defined
        if not (key := next((key for key, (_, defines, _) in offers.items() if defines & missing), None)):
            break
        taken[key], defines, uses = offers.pop(key)
        defined, used = defined | defines, used | uses
    return "\n".join(text.rstrip() + "\n" for _, text in sorted(taken.items()))
