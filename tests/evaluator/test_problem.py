"""Loading problems, and --set."""

import pytest

from evaluator import Problem, ProblemError, UsageError
from evaluator.source.overrides import apply_overrides, value_of

TEXT = """\
größe = 3; batch_size = 2**7  # a comment
height, width = 32, 64
depth = length = 8
kernel: int = 3
shape = (batch_size, height)
layers = [4, 4]
if kernel:
    height = (
        16
    )
unused = 1
def sizes(unused=0):
    return größe, batch_size, height, width, depth, length, kernel, shape, layers + [unused]
"""


def sizes(**overrides):
    namespace = {}
    exec(apply_overrides(TEXT, overrides), namespace)
    return namespace["sizes"]()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"batch_size": 4}, (3, 4, 16, 64, 8, 8, 3, (4, 32), [4, 4, 0])),
        ({"height": 5}, (3, 128, 5, 64, 8, 8, 3, (128, 5), [4, 4, 0])),
        ({"width": 5, "depth": 2}, (3, 128, 16, 5, 2, 8, 3, (128, 32), [4, 4, 0])),
        ({"kernel": [1, 5], "layers": (7,)}, (3, 128, 16, 64, 8, 8, (1, 5), (128, 32), [7, 0])),
    ],
)
def test_overrides_reach_every_kind_of_assignment(overrides, expected):
    assert sizes(**overrides) == expected
    assert apply_overrides(TEXT, overrides).count("\n") == TEXT.count("\n")


def test_names_that_cannot_be_set():
    with pytest.raises(UsageError, match="Did you mean batch_size"):
        sizes(batchsize=1)
    with pytest.raises(UsageError, match="changes nothing"):
        sizes(unused=2)


def test_the_value_of_a_constant():
    assert [value_of(TEXT, name) for name in ("batch_size", "height", "length", "shape")] == [128, 16, 8, None]


def test_setting_the_present_value_is_the_same_problem():
    problem = Problem(name="p", text=TEXT)
    assert problem.with_overrides({"width": 64}).digest == problem.digest != problem.with_overrides({"width": 6}).digest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_as_windows_saves_it_is_the_same_problem(encoding, tmp_path):
    path = tmp_path / "p.py"
    path.write_bytes((TEXT + "\n\n").replace("\n", "\r\n").encode(encoding))
    assert Problem.load(path).text == TEXT


def test_a_syntax_error_names_its_line(tmp_path):
    (tmp_path / "p.py").write_text("a = 1\nb = (\n")
    with pytest.raises(ProblemError, match="line 2"):
        Problem.load(tmp_path / "p.py")
