"""The reply parser, on the forms in which models really answer."""

import ast
import random
from textwrap import indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.llm.replies.parser import extract
from agent.search.session import _candidate_of
from agent.store.records import Origin
from agent.store.runs import Attempt
from evaluator.errors import Failure
from evaluator.limits import REPLY_BYTES
from evaluator.source.static import check_source
from evaluator.text import decode

IMPORTS = "import torch\nfrom torch import nn\n"
KERNEL = '''SOURCE = r"""
#include <cmath>

extern "C" void scale(float* x, long n) {
    for (long i = 0; i < n; ++i) x[i] *= 2;
}
"""
SIZES = [
    64,
    128,
]


@torch.no_grad()
def launch(x):
    return build(SOURCE, SIZES)(x)


def build(source, sizes):
    return lambda x: x * 2
'''
CLASS = """class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        y = launch(
            x,
        )
        return y
"""
CODE = f"{IMPORTS}\n{KERNEL}\n\n{CLASS}"
DRAFT = f"{IMPORTS}\nclass ModelNew(nn.Module):\n    def forward(self, x):\n        return x + 1\n"
SKETCH = "class ModelNew(nn.Module):\n    def forward(self, x):\n        ...\n"
USAGE = "model = ModelNew()\nprint(model(torch.randn(4)))\n"
COMPARISON = """size = 4
x = torch.randn(size, device="cuda")
reference, fast = Model().cuda(), ModelNew().cuda()
torch.cuda.synchronize()
with torch.no_grad():
    assert torch.allclose(reference(x), fast(x))
"""
INPUTS = "def get_inputs():\n    return [torch.randn(1)]\n\n\ndef get_init_inputs():\n    return []\n"
MAIN = f'if __name__ == "__main__":\n{indent(USAGE, "    ")}    get_inputs()\n'


def fence(code, language="python", mark="```"):
    return f"{mark}{language}\n{code}{mark}\n"


def same(found, expected=CODE):
    return ast.dump(ast.parse(found)) == ast.dump(ast.parse(expected))


def failure_of(reply, **named):
    with pytest.raises(Failure) as raised:
        check_source(extract(reply, **named))
    return raised.value


FORMS = {
    "bare source": CODE,
    "one block": f"Here it is:\n\n{fence(CODE)}\nIt fuses the chain.",
    "no language": fence(CODE, ""),
    "another language's name": fence(CODE, "cuda"),
    "py": fence(CODE, "py"),
    "capitals and a title": fence(CODE, 'Python title="model.py"'),
    "tildes": fence(CODE, mark="~~~"),
    "four backticks": fence(CODE, mark="````"),
    "a block inside a Markdown block": fence(f"Answer:\n{fence(CODE)}", "markdown", "````"),
    "fence after prose": f"Here is `ModelNew`, ~2x faster: {fence(CODE)}",
    "fence after code": f"```python\n{CODE.rstrip()}```",
    "prose after the fence": f"```python\n{CODE}``` That is all.",
    "indented in a list": f"1. The file:\n\n{indent(fence(CODE), '   ')}\n2. Run it.",
    "indented without a fence": f"The file:\n\n{indent(CODE, '    ')}\nThat is all.",
    "only indented": indent(CODE, "    "),
    "quoted": indent(fence(CODE), "> ", lambda _: True),
    "left open": f"Here it is:\n```python\n{CODE}",
    "left open before prose": f"```python\n{CODE}\nThis kernel fuses both steps.\n",
    "only closed": f"{CODE}```\n\nThis kernel fuses both steps.\n",
    "only closed, then an example": f"{CODE}```\n\nUse it so:\n{fence(USAGE)}",
    "draft left open": f"```python\n{DRAFT}\nNo, better:\n{fence(CODE)}",
    "no fence": f"Here's the file.\n\n{CODE}\nIt's faster (I hope).\n",
    "tagged reasoning": f"<think>\n{fence(DRAFT)}</think>\n{fence(CODE)}",
    "closing tag alone": f"Let me think.\n```python\n{DRAFT}</think>{fence(CODE)}",
    "bare source after reasoning": f"<think>{DRAFT}</think>\n\n{CODE}",
    "answer tags": f"<reasoning>Hm.</reasoning><answer>{CODE}</answer>",
    "untagged drafts": f"First:\n{fence(DRAFT)}Wait, no.\n\n{DRAFT}\nFinal answer:\n{fence(CODE)}",
    "unfenced drafts": f"First:\n\n{DRAFT}\nWait, that is wrong.\n\n{CODE}",
    "broken draft": f"{fence(DRAFT.replace('x + 1', 'x +'))}Better:\n{fence(CODE)}",
    "example after": f"{fence(CODE)}Use it so:\n{fence(USAGE)}{fence('pip install ninja' + chr(10), 'bash')}",
    "unfinished example after": f"{fence(CODE)}Use it so:\n```python\nmodel = ModelNew(",
    "unfinished inputs after": f"{fence(CODE)}And:\n```python\ndef get_inputs():\n    return [torch.randn(",
    "example in the block": fence(f"{CODE}\n{USAGE}"),
    "example without a fence": f"Here:\n\n{CODE}\n# Usage\n{USAGE}\nThat is all.",
    "example with inputs and a comparison": fence(CODE + COMPARISON),
    "example in a function": fence(f"{CODE}def check():\n{indent(USAGE, '    ')}check()\n"),
    "example that calls its own inputs": fence(f"{CODE}{INPUTS}print(ModelNew(*get_init_inputs())(*get_inputs()))\n"),
    "example before": f"To be used so:\n{fence(USAGE)}{fence(CODE)}",
    "example that has the imports": fence(f"{IMPORTS}from fast import ModelNew\n{USAGE}") + fence(KERNEL + CLASS),
    "example in a session": f"{fence(CODE)}{fence(indent(USAGE, '>>> '))}",
    "cut off in its example": f"```python\n{CODE}\nmodel = ModelNew()\nprint(model(",
    "before the tag": f"{fence(DRAFT)}Wait, no. Final:\n{fence(CODE)}</think>\n\nIt can't be made faster.",
    "before the tag, which ends the reply": f"<think>\n{fence(CODE)}</think>",
    "before the tag, unfenced": f"<think>So:\n\n{CODE}</think>That is the file.",
    "before the tag, left open": f"```python\n{CODE}</think>That is the file.",
    "before the tag and a closing remark": f"{fence(CODE)}That should do.\n</think>It fuses the chain.",
    "before the tag, in two blocks": f"{fence(IMPORTS + KERNEL)}and\n{fence(CLASS)}</think>Done.",
    "before an example and the tag": f"{fence(CODE)}Use it so:\n{fence(USAGE)}</think>Done.",
    "before the tag, quoted after it": f"{fence(CODE)}</think>The class is:\n{fence(SKETCH)}Use it so:\n{fence(USAGE)}",
    "sketch after": f"{fence(CODE)}The class is:\n{fence(SKETCH)}",
    "split": f"{fence(IMPORTS)}The kernel:\n{fence(KERNEL)}The module:\n{fence(CLASS)}",
    "split, with C++ between": fence(IMPORTS + KERNEL) + fence("int main() { return 0; }\n", "cpp") + fence(CLASS),
    "own inputs and main block": fence(f"{CODE}\n{INPUTS}\n{MAIN}"),
    "cut off in its own inputs": f"```python\n{CODE}\ndef get_inputs():\n    return [torch.randn(",
    "cut off in its main block": f"```python\n{CODE}\nif __name__ == '__main__':\n    model = ModelNew(",
}


@pytest.mark.parametrize("reply", FORMS.values(), ids=FORMS)
def test_the_final_candidate_is_found(reply):
    assert same(extract(reply))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_windows_line_ends(encoding):
    assert extract(decode(f"Voilà:\n{fence(CODE)}".replace("\n", "\r\n").encode(encoding))) == CODE


@pytest.mark.parametrize("alias", ["ModelNew = Fused", "ModelNew: type = Fused", "Model = ModelNew = Fused"])
@pytest.mark.parametrize("between", ["", "```\nAnd its name:\n```python\n"], ids=["one block", "two blocks"])
def test_an_alias(alias, between):
    code = CODE.replace("ModelNew", "Fused")
    assert same(extract(fence(f"{code}{between}{alias}\n")), f"{code}{alias}\n")


def test_a_kernel_that_follows_the_class():
    assert same(extract(fence(IMPORTS + CLASS) + "with\n" + fence(KERNEL)), IMPORTS + CLASS + KERNEL)


def test_a_revised_class_takes_only_what_it_needs_from_the_draft():
    draft = CODE.replace("return y", "return -y") + "unused = print('built')\n"
    assert same(extract(f"{fence(draft)}The sign is wrong:\n{fence(CLASS)}"))


@pytest.mark.parametrize("text", ["```\nx\n```", "    ```python\n    x\n    ```", "</think>", "<code>x</code>"])
def test_markup_inside_a_string_is_code(text):
    code = f'{CODE}NOTE = """\n{text}\n"""\n'
    assert extract(code) == code
    assert same(extract(f"Here:\n{fence(code)}"), code)


def test_input_functions_stay_if_the_candidate_calls_them():
    code = f"{CODE}def get_inputs():\n    return []\nSHAPES = get_inputs()\n"
    assert same(extract(fence(code)), code)


@pytest.mark.parametrize("needed", [KERNEL, f"{KERNEL}launch.calls = 0\n", f"{KERNEL}ModelNew.size = SIZES[0]\n"])
@pytest.mark.parametrize("example_first", [False, True])
def test_what_the_candidate_needs_outlives_an_example(needed, example_first):
    rest = COMPARISON + needed if example_first else needed + COMPARISON
    assert same(extract(fence(IMPORTS + CLASS + rest)), IMPORTS + CLASS + needed)


def test_an_answer_that_the_server_filed_under_reasoning(tmp_path):
    (tmp_path / "reasoning.md").write_text(f"So:\n{fence(CODE)}")
    (tmp_path / "reply.md").write_text("The code above fuses the chain.")
    assert _candidate_of(Attempt(tmp_path, 1, 1, Origin(author="tester"))) == CODE


NO_CODE = {
    "empty": (" \n", "empty"),
    "prose": ("I can't write ModelNew for that.", "no Python code"),
    "another class": (fence(CODE.replace("ModelNew", "Model")), "does not define"),
    "only drafts": (f"<think>{fence(DRAFT)}</think>I give up.", "drafts"),
    "a draft that is doubted": (f"{fence(DRAFT)}Wait, that is wrong.</think>Use a kernel.", "drafts"),
    "a draft long before the tag": (f"{fence(DRAFT)}{'And so on. ' * 50}</think>Use a kernel.", "drafts"),
    "a draft, then another class": (f"{fence(DRAFT)}</think>{fence(CODE.replace('ModelNew', 'Fast'))}", "drafts"),
    "a draft, then an answer that is cut off": (f"{fence(DRAFT)}</think>```python\n{IMPORTS}x = (", "cut off"),
    "in the reasoning": (f"<think>\n{fence(DRAFT)}Now let me", "cut off"),
    "in a string": (f"{fence(DRAFT)}```python\n{CODE[: CODE.index('for (long')]}", "cut off"),
    "before the class": (f"{fence(DRAFT)}```python\n{IMPORTS}{KERNEL}", "cut off"),
    "in the constructor": (f"```python\n{CODE[: CODE.index('    def forward')]}", "cut off"),
    "in a call": (f"```python\n{CODE[: CODE.rindex('        )')]}", "cut off"),
}


@pytest.mark.parametrize(("reply", "reason"), NO_CODE.values(), ids=NO_CODE)
def test_no_code_says_why(reply, reason):
    failure = failure_of(reply)
    assert failure.status == "no_code" and reason in failure.reason


def test_a_reply_cut_anywhere_in_its_answer_does_not_fall_back_on_a_draft():
    for end in range(CODE.rindex("return y")):
        with pytest.raises(Failure, match="cut off"):
            pytest.fail(f"{CODE[:end]!r} gave " + extract(f"{fence(DRAFT)}Better:\n```python\n{CODE[:end]}"))


def test_the_server_can_say_that_a_reply_is_cut_off():
    assert "cut off" in failure_of(fence(DRAFT) + "But wait", cut_off=True).reason


@pytest.mark.parametrize("wrap", [str, fence, lambda code: fence(DRAFT) + fence(code)], ids=["bare", "fenced", "draft"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(self, x):", "(self, x)"),
        ("__init__()", "__init__("),
        ("return y", "return y y"),
        ("import nn", "import"),
        ("        super().__init__()\n", ""),
    ],
)
def test_a_syntax_error_is_reported_as_one(wrap, right, wrong):
    assert failure_of(wrap(CODE.replace(right, wrong))).status == "compile_error"


def test_a_reply_over_the_limit_is_rejected():
    assert failure_of("x" * (REPLY_BYTES + 1)).status == "rejected"


PROSE = [
    "Let me think about the kernel.",
    "It's memory-bound (8 bytes an element), so `ModelNew` should fuse it.",
    "## Plan",
    "1. Load x.\n2. Scale it:\n   - by two",
    "for each element, we multiply by two.",
    "if n is odd, there's a tail.",
    "Wrap the code in ```python fences``` as asked.",
    "The speed-up is ≈2, naïvely.",
    "**Note:** import order matters.",
    "---",
]


@pytest.mark.parametrize("seed", range(4))
def test_a_candidate_survives_random_wrapping(seed):
    pick = random.Random(seed)

    def block(code):
        text = fence(code, pick.choice(["python", "py", "", "Python"]), pick.choice(["```", "~~~", "````"]))
        return indent(text, pick.choice(["", "", "  ", "    ", "\t"]))

    def chatter(*extras):
        return "\n\n".join(pick.choices([*PROSE, *extras], k=pick.randrange(6))) + "\n\n"

    for _ in range(100):
        reasoning = chatter(block(DRAFT), block(SKETCH), f"Say:\n\n{DRAFT}\nOr not.", fence("int i = 0;\n", "cpp"))
        reasoning = pick.choice(["{}", "<think>{}</think>\n", "{}</think>"]).replace("{}", reasoning)
        code = CODE + pick.choice(["", INPUTS, INPUTS + MAIN])
        answer = pick.choice(
            [
                block(code) + chatter(block(USAGE), block(SKETCH)),
                block(IMPORTS + KERNEL) + chatter() + block(CLASS) + chatter(block(USAGE)),
                f"```python\n{code}",
                f"The answer:\n\n{code}\n{chatter()}",
            ]
        )
        reply = (reasoning + answer).replace("\n", pick.choice(["\n", "\r\n"]))
        assert same(extract(decode(reply.encode(pick.choice(["utf-8", "utf-8-sig", "utf-16"]))))), reply


PIECES = [*CODE.splitlines(keepends=True), *PROSE, DRAFT, MAIN, "```", "```python\n", "~~~", "<think>", "</think>"]
PIECES += ["\n", "\r", "\0", "\f", "\ud800", "\\", "    ", '"""', "(", ";", "ModelNew = ", "(" * 300, "1+" * 2000]


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=30).map("".join))
def test_any_text_gives_a_candidate_or_a_failure(text):
    try:
        assert "ModelNew" in extract(text)
    except Failure as failure:
        assert failure.status == "no_code" and failure.reason
