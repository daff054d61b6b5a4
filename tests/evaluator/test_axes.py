"""Reading a problem's AXES, and --axis."""

import json

import pytest

from agent.options import load_options
from evaluator import Problem, ProblemError, UsageError
from evaluator.source.axes import axes_of
from evaluator.source.constants import value_of

PLAIN = (
    "batch_size = 8\nsize = 2**4\nheight = width = size\nidle = 1\ndef get_inputs(): return batch_size, height, width\n"
)
DECLARED = 'AXES = {\n    "batch_size": (1, 256),\n}  # inclusive\n' + PLAIN


def loaded(text, tmp_path, **given):
    return Problem.of_text(text).with_overrides(load_options({"workspace": tmp_path, **given}).overrides)


def test_a_problem_without_axes_has_none():
    assert axes_of(PLAIN) == axes_of("AXES = (1, 2)\ndef f(x): return x.sum(AXES)\n") == {}


def test_a_range_is_written_into_the_source_and_survives_json(tmp_path):
    problem = loaded(DECLARED, tmp_path, axis=["width = 3..9", "height=1..4"])
    assert axes_of(problem.source) == {"batch_size": (1, 256), "height": (1, 4), "width": (3, 9)}
    assert problem.source.splitlines()[3:] == PLAIN.splitlines()
    stored = Problem.of_text(DECLARED).with_overrides(json.loads(json.dumps(problem.overrides)))
    assert stored.digest == problem.digest != Problem.of_text(DECLARED).digest


def test_every_spelling_of_a_range_gives_one_problem(tmp_path):
    spellings = [
        {"axis": ["size=1..9"]},
        {"axis": {"size": (1, 9)}},
        {"axis": "size=1..9"},
        {"set": ["AXES.size=1..9"]},
    ]
    digests = {loaded(PLAIN, tmp_path, **given).digest for given in spellings}
    (tmp_path / "fusewright.toml").write_text('[axis]\nsize = "1..9"\n')
    assert digests == {loaded(PLAIN, tmp_path).digest}
    assert axes_of(loaded(PLAIN, tmp_path, axis=["width=2..3"]).source) == {"size": (1, 9), "width": (2, 3)}
    assert axes_of(loaded(PLAIN, tmp_path, axis=["size=2..3"]).source) == {"size": (2, 3)}


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("size", "NAME=LOW..HIGH"),
        ("size=9..1", "low end"),
        ("size=1.5..3", "whole numbers"),
        ("sise=1..3", "Did you mean size"),
        ("idle=1..3", "never reads"),
    ],
)
def test_a_bad_axis_is_explained(axis, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        loaded(PLAIN, tmp_path, axis=[axis])


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ('{"size": (1, size)}', "literal dictionary"),
        ('["size"]', "literal dictionary"),
        ('{"size": (1, 2, 3)}', "two whole numbers"),
        ('{"depth": (1, 2)}', "no module-level constant"),
    ],
)
def test_a_bad_declaration_is_explained(declaration, message):
    with pytest.raises(ProblemError, match=message):
        axes_of(f"{PLAIN}AXES = {declaration}\n")


def test_a_constant_has_the_value_of_the_one_that_it_defaults_to():
    assert value_of(PLAIN, "height") == value_of(PLAIN, "width") == 16
