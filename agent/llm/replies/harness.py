"""Removes what a reply adds to try its candidate out: a `__main__` block, an example of its use, and input functions.

They would run when the candidate is imported, where they lack the problem's names and may need another device.
"""

import ast
import re

from agent.llm.replies.blocks import Block, lines_of, names_in, statements_of

HARNESS = re.compile(r"^(def get_(init_)?inputs\b|if __name__\b)", re.MULTILINE)
_INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")
_LONGEST_EXAMPLE = 300  # statements after the candidate; it bounds the work on text that only looks like a reply


def without_harness(source: str) -> str:
    for find in (_main_blocks, _example, _unused_input_functions):
        if (block := Block(source)).tree is None:
            break
        dropped = {number for statement in find(block) for number in lines_of(statement)}
        source = "\n".join(line for number, line in enumerate(source.split("\n")) if number not in dropped)
    return source.rstrip() + "\n"


def _body(block: Block) -> list[ast.stmt]:
    return block.tree.body if block.tree else []


def _main_blocks(block: Block) -> list[ast.stmt]:
    return [statement for statement in _body(block) if _is_main_block(statement)]


def _is_main_block(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return True
    return False


def _unused_input_functions(block: Block) -> list[ast.stmt]:
    found = [node for node in _body(block) if isinstance(node, ast.FunctionDef) and node.name in _INPUT_FUNCTIONS]
    used = names_in(block.text)[1] if found else set()
    return [function for function in found if function.name not in used]


def _example(block: Block) -> list[ast.stmt]:
    """It starts with the first statement after the candidate that builds a model, or with one that prepares for that.

    From there on, only what the candidate needs is kept.
    """
    body = _body(block)
    if not any(map(_builds_a_model, body)):
        return []
    after = 1 + max((i for i, statement in enumerate(body) if _defines_the_candidate(statement)), default=len(body))
    if len(body) - after > _LONGEST_EXAMPLE:
        return []
    texts = statements_of(block)
    names = {i: names_in(texts[i]) for i in range(after, len(body))}
    needed = names_in("\n".join(texts[:after]))[1] - {"ModelNew"}
    extra = set(names)
    while kept := {i for i in extra if names[i][0] & needed or _configures(body[i], needed | {"ModelNew"})}:
        extra -= kept
        needed = needed.union(*(names[i][1] for i in kept)) - {"ModelNew"}
    start = min((i for i in extra if _builds_a_model(body[i])), default=len(body))
    for i in sorted(extra, reverse=True):
        if i < start and any(names[i][0] & names[later][1] for later in extra if later >= start):
            start = i
    return [body[i] for i in extra if i >= start]


def _defines_the_candidate(statement: ast.stmt) -> bool:
    """An example's `from kernel import ModelNew` does not."""
    for node in ast.walk(statement):
        match node:
            case ast.ClassDef("ModelNew") | ast.FunctionDef("ModelNew") | ast.Name("ModelNew", ast.Store()):
                return True
            case ast.alias(asname="ModelNew"):
                return True
    return False


def _builds_a_model(statement: ast.stmt) -> bool:
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(isinstance(function, ast.Name) and function.id in ("ModelNew", "Model") for function in calls)


def _configures(statement: ast.stmt, names: set[str]) -> bool:
    """Whether it sets an attribute or an item of one of these, as in `library.launch.argtypes = [...]`."""
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    if not isinstance(target, ast.Attribute | ast.Subscript):
        return False
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    return isinstance(target, ast.Name) and target.id in names
