"""Takes the final `ModelNew` from a reply, with whatever it needs from the reply's other blocks."""

import ast
import builtins
import re
import symtable
import warnings

from agent.replies.blocks import Block, blocks_of, syntax_error
from evaluator.errors import Failure
from evaluator.limits import MIB, REPLY_BYTES
from evaluator.source import globals_read, parse
from evaluator.text import normalise

_DEFINES = re.compile(
    r"^\s*(class\s+ModelNew\b|def\s+ModelNew\b|(\w+\s*=\s*)*ModelNew\s*(:.*)?=[^=]|(from|import) .* as ModelNew\b)",
    re.MULTILINE,
)
_THOUGHT = r"(?:think|thinking|thought|reasoning)"
_CUT_OFF = "The reply is cut off before its code ends. Think less, or allow more tokens with --reply-tokens."
_IGNORED = ("get_inputs", "get_init_inputs")


def extract(reply: str, cut_off: bool = False) -> str:
    """The candidate's source. Raises a Failure that says why there is none."""
    if len(reply) > REPLY_BYTES:
        raise Failure("rejected", f"The reply is larger than the limit of {REPLY_BYTES // MIB} MiB.")
    if cut_off:
        raise Failure("no_code", _CUT_OFF)
    text = normalise(reply)
    if _DEFINES.search(text) and not syntax_error(text):
        return text.rstrip() + "\n"  # a source file stays as it is, so that line numbers in errors hold
    answer = _without_reasoning(text)
    blocks = blocks_of(answer)
    defining = [block for block in blocks if _DEFINES.search(block.text)]
    if blocks and _is_cut_short(blocks[-1]):
        raise Failure("no_code", _CUT_OFF)
    if not defining:
        raise Failure("no_code", _why_no_code(text, answer, blocks))
    final = next((block for block in reversed(defining) if not _is_sketch(block)), defining[-1])
    return _without_harness(_completed(final, blocks))


def _without_reasoning(text: str) -> str:
    answer = re.split(rf"</{_THOUGHT}>", text)[-1]
    if re.search(rf"^\s*<{_THOUGHT}>", answer, re.MULTILINE):
        raise Failure("no_code", _CUT_OFF)
    return re.sub(r"</?(answer|code|solution|python)>", "\n", answer)


def _why_no_code(text: str, answer: str, blocks: list[Block]) -> str:
    if not text.strip():
        return "The reply is empty."
    if answer != text and _DEFINES.search(text):
        return "The reply has drafts in its reasoning, but no `ModelNew` in its answer."
    return "The code does not define `ModelNew`." if blocks else "The reply has no Python code."


def _is_cut_short(last: Block) -> bool:
    """Whether the reply stops in the middle of a candidate. An unfinished example of its use does no harm."""
    if last.closed:
        return False
    if not _DEFINES.search(last.text):
        return last.unfinished and "ModelNew" not in last.text
    tree = last.tree
    if tree is None:
        return last.unfinished
    end = tree.body[-1]
    returns = any(isinstance(node, ast.Return) for node in ast.walk(end))
    return isinstance(end, ast.ClassDef) and end.name == "ModelNew" and not returns and _is_plain_module(end)


def _is_sketch(block: Block) -> bool:
    """A quotation of the class with parts left out, as in an explanation after the answer."""
    classes = [
        node
        for node in ast.walk(block.tree or ast.Module([], []))
        if isinstance(node, ast.ClassDef) and node.name == "ModelNew"
    ]
    if not classes:
        return block.tree is None and bool(re.search(r"^\s*\.\.\.\s*$", block.text, re.MULTILINE))
    nodes = list(ast.walk(classes[-1]))
    elided = any(isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant) and n.value.value is ... for n in nodes)
    has_forward = any(isinstance(node, ast.FunctionDef) and node.name == "forward" for node in nodes)
    return elided or (not has_forward and _is_plain_module(classes[-1]))


def _is_plain_module(node: ast.ClassDef) -> bool:
    """So it has no forward() to inherit."""
    return any(ast.unparse(base).endswith("nn.Module") for base in node.bases)


def _completed(final: Block, blocks: list[Block]) -> str:
    """Add the blocks that define the names it lacks: the nearest before it, or else after it."""
    if final.tree is None:
        return final.text
    position = next(i for i, block in enumerate(blocks) if block is final)
    order = [*reversed(range(position)), *range(position + 1, len(blocks))][:200]
    # From a draft only single statements are taken, or its kernels would be built as well.
    pool = [
        ((i, line), part, _names(part)[0])
        for i in order
        if blocks[i].tree
        for line, part in (
            reversed(list(enumerate(_statements(blocks[i].text))))
            if _DEFINES.search(blocks[i].text)
            else [(0, blocks[i].text)]
        )
    ]
    taken: dict[tuple[int, int], str] = {}
    while True:
        before = [text for (i, _), text in sorted(taken.items()) if i < position]
        source = "\n".join([*before, final.text, *(text for (i, _), text in sorted(taken.items()) if i > position)])
        defined, used = _names(source)
        found = next(
            ((key, part) for key, part, defines in pool if key not in taken and defines & (used - defined)), None
        )
        if found is None:
            return source
        taken[found[0]] = found[1]


def _names(source: str) -> tuple[set[str], set[str]]:
    """The module-level names that the source defines, and those that it uses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = symtable.symtable(source, "candidate.py", "exec")
    except SyntaxError:
        return set(), set()
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return defined, globals_read(module) - set(dir(builtins))


def _span(statement: ast.stmt) -> slice:
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return slice(first - 1, statement.end_lineno)


def _statements(source: str) -> list[str]:
    lines = source.split("\n")
    return ["\n".join(lines[_span(statement)]) + "\n" for statement in parse(source).body]


def _without_harness(source: str) -> str:
    """Drop the `__main__` block, and then the reply's own input functions unless other code still calls them."""
    for is_harness in (_is_main_block, _is_input_function):
        if (tree := Block(source, closed=True).tree) is None:
            break
        lines, used = source.split("\n"), _names(source)[1]
        for statement in reversed(tree.body):
            if is_harness(statement) and getattr(statement, "name", None) not in used:
                del lines[_span(statement)]
        source = "\n".join(lines)
    return source.rstrip() + "\n"


def _is_main_block(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.If)
        and ast.unparse(statement.test) == "__name__ == '__main__'"
        and not statement.orelse
    )


def _is_input_function(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef) and statement.name in _IGNORED
