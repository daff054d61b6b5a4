"""The choice among the fuser's programs: by time, within a limit on memory."""

from types import SimpleNamespace

import pytest
from sources import GPU, problem_text

from agent.fuser.job import choose
from agent.fuser.measuring import Measured
from agent.fuser.proposer import fuse
from evaluator import Problem
from evaluator.limits import GIB


def chosen(limit, **extra_gib):
    """The first program is the slowest. Eager mode needs 4 GiB, and the weights and inputs take 1 GiB."""
    measured = [
        Measured(SimpleNamespace(approach=name), {}, 10 - position, int((4 + extra) * GIB))
        for position, (name, extra) in enumerate(extra_gib.items())
    ]
    kept, notes = choose(measured, 4 * GIB, GIB, limit)
    return [each.program.approach for each in kept], notes


def test_the_default_admits_derived_copies():
    kept, (note,) = chosen(None, lean=-1, copies=1.5, greedy=3)
    assert kept == ["copies", "lean"]
    assert "'greedy'" in note and "3 GiB more" in note and "--max-extra-memory" in note


def test_a_limit_moves_the_line():
    assert chosen(0, lean=-1, copies=1.5, greedy=3)[0] == ["lean"]
    assert chosen(3, lean=-1, copies=1.5, greedy=3)[0] == ["greedy", "copies", "lean"]


def test_only_the_users_limit_leaves_no_program():
    assert chosen(None, greedy=3) == (["greedy"], [])
    assert chosen(1, greedy=3)[0] == []


@pytest.mark.gpu
def test_programs_are_tuned_and_verify_without_deriving_on_every_call(evaluator):
    layers = "self.linear = nn.Linear(4096, 4096)\nself.conv = nn.Conv2d(16, 32, 3)"
    inputs = "torch.randn(256, 4096), torch.randn(8, 16, 64, 64)"
    problem = Problem(
        name="both", text=problem_text(layers, "return self.linear(x).relu(), self.conv(y).relu()", inputs, "x, y")
    )
    fused = fuse(evaluator, problem, GPU)
    assert fused.notes == [] and {"split products", "whole chain", "fused tail"} == {p.approach for p in fused.programs}
    assert fused.programs == sorted(fused.programs, key=lambda program: program.tuned_ms)
    verdict = evaluator.evaluate(problem, next(p.source for p in fused.programs if p.approach == "split products"), GPU)
    assert verdict.verified, verdict.reason
    assert not [kernel.name for kernel in verdict.kernels if "CatArray" in kernel.name]  # which deriving would launch
