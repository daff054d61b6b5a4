"""Takes the final `ModelNew` from a reply, with whatever it needs from the reply's other blocks."""

import ast
import builtins
import re
import symtable
import warnings

from agent.llm.replies.blocks import Block, blocks_of
from evaluator.errors import Failure
from evaluator.limits import MIB, REPLY_BYTES, SOURCE_BYTES
from evaluator.source.static import globals_read
from evaluator.text import normalise

_DEFINES = re.compile(
    r"^[ \t]*((class|def) +ModelNew\b|(\w+ *= *){0,3}ModelNew *(:[^=\n]*)?=[^=]|(from|import) .* as ModelNew\b)",
    re.MULTILINE,
)
_HARNESS = re.compile(r"^(def get_(init_)?inputs\b|if __name__\b)", re.MULTILINE)
_THOUGHT = r"(?:think|thinking|thought|reasoning)"
_CUT_OFF = "The reply is cut off before its code ends. Think less, or allow more tokens with --reply-tokens."
_IGNORED = ("get_inputs", "get_init_inputs")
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
    answer = _without_reasoning(text)
    blocks = blocks_of(answer)
    if blocks and not blocks[-1].closed:
        blocks[-1] = _without_unfinished_harness(blocks[-1])
        if _is_cut_short(blocks[-1], blocks[:-1]):
            raise Failure("no_code", _CUT_OFF)
    defining = [block for block in blocks if _DEFINES.search(block.text)]
    if not defining and len(answer) > SOURCE_BYTES and "ModelNew" in answer:
        raise Failure("rejected", f"The source is larger than the limit of {SOURCE_BYTES // MIB} MiB.")
    if not defining:
        raise Failure("no_code", _why_no_code(text, answer, blocks))
    final = next((block for block in reversed(defining) if not _is_sketch(block)), defining[-1])
    return _without_harness(_completed(final, blocks))


def _without_reasoning(text: str) -> str:
    ends = [0, *(tag.end() for tag in re.finditer(rf"</{_THOUGHT}>", text))]
    if len(ends) > 1:  # a tag in a string or a comment of the final code ends nothing
        whole = [block.text for block in blocks_of(text) if block.fenced and block.closed and block.tree]
        code = next((code for code in reversed(whole) if _DEFINES.search(code)), "")
        ends = ends[: len(ends) - len(re.findall(rf"</{_THOUGHT}>", code))]
    answer = text[ends[-1] :]
    if re.search(rf"^[ \t]*<{_THOUGHT}>", answer, re.MULTILINE):
        raise Failure("no_code", _CUT_OFF)
    wrapped = re.search(r"<(answer|code|solution|python)>", answer)
    if wrapped and not _DEFINES.search(answer[: wrapped.start()]) and "ModelNew" in answer[wrapped.end() :]:
        return re.sub(rf"</?{wrapped[1]}>", "\n", answer)
    return answer


def _why_no_code(text: str, answer: str, blocks: list[Block]) -> str:
    if not text.strip():
        return "The reply is empty."
    if answer != text and _DEFINES.search(text):
        return "The reply has drafts in its reasoning, but no `ModelNew` in its answer."
    return "The code does not define `ModelNew`." if blocks else "The reply has no Python code."


def _without_unfinished_harness(last: Block) -> Block:
    """Small models write on after the candidate until their tokens run out."""
    if last.stops_short and (defines := _DEFINES.search(last.text)):
        harness = _HARNESS.search(last.text, defines.end())
        if harness and not _DEFINES.search(last.text, harness.end()):
            return Block(last.text[: harness.start()])
    return last


def _is_cut_short(last: Block, earlier: list[Block]) -> bool:
    """Whether the reply stops in the middle of a candidate. An unfinished example of its use does no harm."""
    if last.closed:
        return False
    if not _DEFINES.search(last.text):
        if "ModelNew(" in last.text or _HARNESS.match(last.text):
            return False
        draft = next((block for block in reversed(earlier) if _DEFINES.search(block.text)), None)
        if last.stops_short or draft is None:
            return last.stops_short
        defined, used = _names(draft.text)
        completes_it = draft.fenced and _names(last.text)[0] & (used - defined)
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
        # From a draft only single statements are taken, or its kernels would be built as well.
        parts = _statements(blocks[i]) if _DEFINES.search(blocks[i].text) else [blocks[i].text] * bool(blocks[i].tree)
        pool += reversed([((i, number), part) for number, part in enumerate(parts)])
    offers = {key: (part, *_names(part)) for key, part in pool[: 10 * _MOST_BORROWED]}
    taken = {(position, 0): final.text}
    defined, used = _names(final.text)
    while len(taken) <= _MOST_BORROWED:
        missing = used - defined
        if not (key := next((key for key, (_, defines, _) in offers.items() if defines & missing), None)):
            break
        taken[key], defines, uses = offers.pop(key)
        defined, used = defined | defines, used | uses
    return "\n".join(text.rstrip() + "\n" for _, text in sorted(taken.items()))


def _names(source: str) -> tuple[set[str], set[str]]:
    """The module-level names that the source defines, and those that it uses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = symtable.symtable(source[:SOURCE_BYTES], "candidate.py", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set(), set()
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return defined, globals_read(module) - set(dir(builtins))


def _span(statement: ast.stmt) -> slice:
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return slice(first - 1, statement.end_lineno)


def _statements(block: Block) -> list[str]:
    lines = block.text.split("\n")
    return ["\n".join(lines[_span(statement)]) for statement in block.tree.body] if block.tree else []


def _without_harness(source: str) -> str:
    """Drop the `__main__` block, and then the reply's own input functions unless other code still calls them."""
    for is_harness in (_is_main_block, _is_input_function):
        if not _HARNESS.search(source) or (tree := Block(source).tree) is None:
            break
        lines, used = source.split("\n"), _names(source)[1]
        for statement in reversed(tree.body):
            if is_harness(statement) and getattr(statement, "name", None) not in used:
                del lines[_span(statement)]
        source = "\n".join(lines)
    return source.rstrip() + "\n"


def _is_main_block(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return True
    return False


def _is_input_function(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef) and statement.name in _IGNORED
