"""What a verdict records besides its status, and the problems that give no verdict."""

import pytest
import torch
from sources import CPU, Task, native

from evaluator import Problem, ProblemError
from evaluator.device.base import Device
from evaluator.judge import reference
from evaluator.source import tunables

RELU = Task("return torch.relu(x)", "torch.rand(256, 1024)")
KERNEL = native(
    'extern "C" void relu(const float* x, float* y) { for (int i = 0; i < 256 * 1024; ++i) y[i] = x[i] > 0 ? x[i] : 0; }'
)


def test_share_of_time_in_own_kernels(evaluator):
    assert (
        RELU.judge(
            evaluator, "y = torch.empty_like(x)\nlib.relu(ptr(x), ptr(y))\nreturn y", top=KERNEL
        ).own_kernel_share
        > 0
    )
    assert RELU.judge(evaluator, top=KERNEL).own_kernel_share == 0


def test_flags_are_recorded(evaluator):
    assert RELU.judge(evaluator, top="torch.backends.cudnn.benchmark = True").flags == {"cudnn.benchmark": "True"}
    assert RELU.judge(evaluator).flags == {}


def test_the_fastest_tuning_that_is_right_is_judged(evaluator):
    top = "import time\nNAP = 0.02\nSHIFT = 0\nTUNABLE = {'NAP': [0.02, 0],\n    'SHIFT': [1, 0]}"
    forward = "time.sleep(NAP + 0.01 * (not SHIFT))\nreturn x.relu() + SHIFT"
    verdict = RELU.judge(evaluator, forward, top=top)
    assert verdict.verified and verdict.tuned == {"NAP": 0, "SHIFT": 0}
    assert len(verdict.tuning) == 4 and verdict.tuning[2].error.startswith("incorrect") and verdict.tuning[1].ms > 20
    source = tunables.fixed(RELU.candidate(forward, top=top), verdict.tuned)
    assert "\nNAP = 0\n" in source and tunables.choices(source) == []
    assert RELU.judge(evaluator, top="TUNABLE = {'ABSENT': [1]}").status == "rejected"


def test_stale_running_statistics_are_labelled(evaluator):
    task = Task("return self.norm(x)", "torch.rand(16, 8)", "self.norm = nn.BatchNorm1d(8)")
    verdict = task.judge(evaluator, "return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, True)")
    assert verdict.verified and "norm.running_mean" in verdict.labels["stale_buffers"]
    assert "stale_buffers" not in task.judge(evaluator).labels


@pytest.mark.parametrize(
    ("forward", "label"),
    [
        ("return x.mean(1, keepdim=True).softmax(1)", "constant_output"),
        ("return 1 + x.tanh() / 10000", "weak_input"),
        ("assert x.dtype == torch.float32\nreturn x * 2", "fp32_truth"),
    ],
)
def test_labels_on_the_problem(forward, label, evaluator):
    assert label in Task(forward, "torch.rand(16, 8)").judge(evaluator).labels


def test_inputs_that_the_reference_refuses_are_left_out(evaluator):
    verdict = Task("assert x.abs().max() < 1000\nreturn x * 2", "torch.rand(16, 8)").judge(evaluator)
    assert verdict.verified and "AssertionError" in verdict.left_out["beyond fp16 inputs"]


def test_a_problem_with_fixed_inputs_cannot_be_memorised(evaluator):
    task = Task("return x.sin()", "torch.linspace(0.1, 1, 500)")
    remember = "return seen.setdefault(hash(x.numpy().tobytes()), x.sin()).clone() if len(seen) < 20 else 1 / 0"
    assert "ZeroDivisionError" in task.judge(evaluator, remember, top="seen = {}").reason


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task("return x * torch.nan", "torch.rand(8)"), "unverifiable: on every kind of input"),
        (Task("self.n = getattr(self, 'n', 0) + 1\nreturn x * self.n", "torch.rand(8)"), "unverifiable: two calls"),
        (Task("return x @ x", "torch.rand(8, 3)"), r"fails in forward\(\) \(line 12\): RuntimeError"),
        (Task("return x", "torch.rand(8)", top="import not_there"), "needs the package `not_there`"),
        (Task("return x", "torch.rand(8)", top="1 / 0"), r"does not import \(line 4\): ZeroDivisionError"),
        (Task("return x", "torch.rand(2**20, 2**20)"), "needs about .* --set"),
    ],
)
def test_a_broken_problem_is_not_charged_to_the_candidate(task, message, evaluator):
    with pytest.raises(ProblemError, match=message):
        task.judge(evaluator, "return x")


def test_a_problem_without_get_inputs(evaluator):
    problem = Problem(name="short", text=RELU.problem.text.replace("def get_inputs", "def inputs"))
    with pytest.raises(ProblemError, match="lacks `get_inputs`"):
        evaluator.describe(problem, CPU)


@pytest.mark.parametrize(
    ("forward", "sliced"),
    [
        ("return x.softmax(1)", True),
        ("return x - x.mean(0)", False),
        ("return x / len(x)", False),
        ("return x.cumsum(0)", False),
        ("return x.sum()", False),
    ],
)
def test_the_truth_is_sliced_only_where_rows_are_independent(forward, sliced, monkeypatch):
    monkeypatch.setattr(reference, "SLICE_BYTES", 1024)
    with torch.no_grad():
        model = reference.Reference(Task(forward, "torch.rand(50, 64)").problem, CPU, Device())
    assert (len(list(model.slices(model.draw(0)))) > 1) == sliced
