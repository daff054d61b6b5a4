"""Which trial finds which mistake, and what none may refuse. Candidates run in this process, which is far quicker."""

from functools import cache

import pytest
import torch
from sources import Task

from evaluator.device import policy
from evaluator.device.base import Device
from evaluator.judge.reference import Reference
from evaluator.judge.second_look import SecondLook
from evaluator.judge.trials import Trials
from evaluator.numerics.tensors import flatten

LINEAR, LAYER_NORM = "self.linear = nn.Linear(64, 48)", "self.norm = nn.LayerNorm(64)"
WITH_MASK = "torch.randn(32, 64), torch.rand(32, 48) < 0.3"

MASKED_SCORES = Task("return self.linear(x).masked_fill(m, -1e9).log_softmax(1)", WITH_MASK, LINEAR, "x, m")
MASKED_SOFTMAX = Task("return self.linear(x).masked_fill(m, -1e9).softmax(1)", WITH_MASK, LINEAR, "x, m")
ONES_AS_MASK = Task("return x * m", "torch.randn(8, 8), torch.ones(8, 8).long()", arguments="x, m")
ROW_MAXIMUM = Task("return x.amax(1)", "torch.randn(32, 64)")
SOFTMAX = Task("return x.softmax(1)", "torch.randn(16, 100)")
ARGMAX = Task("return x.argmax(1)", "torch.rand(300, 50)")
TOP_VALUES = Task("return x.topk(2).values", "torch.randn(2, 8192)")
TOP_INDICES = Task("return x.topk(3).indices", "torch.randn(32, 64)")
NORM = Task("return self.norm(x)", "torch.rand(16, 64)", LAYER_NORM)
NORM_SILU = Task("return F.silu(self.norm(x))", "torch.rand(16, 64)", LAYER_NORM)
LINEAR_NORM = Task("return self.norm(self.linear(x))", "torch.randn(32, 64)", LINEAR + "\nself.norm = nn.LayerNorm(48)")
SATURATED = Task("return self.linear(x).sigmoid()", "torch.randn(64, 64) * 4", LINEAR)
UNEVEN_ROWS = Task("return self.linear(x)", "torch.randn(64, 64) * torch.randn(64, 1).mul(3).exp()", LINEAR)
ROUND_TRIP = Task("return (x * 3).bfloat16().float() + 1", "torch.randn(48, 20)")
QUANTISED = Task("return self.linear((x / 3).half().float())", "torch.randn(32, 64)", LINEAR)
UPCAST = Task("return (x.float() * 1.1).bfloat16() * 3", "torch.randn(8, 64)", precision="bf16")
AUTOCAST = Task(
    "with torch.autocast('cpu'):\n    return self.linear(x)", "torch.rand(32, 64)", LINEAR, precision="native"
)
MIXED = Task(
    "return self.linear(x.float()).to(x.dtype) + torch.rand_like(x)[:, :48]",
    "torch.randn(32, 64).bfloat16()",
    LINEAR,
    precision="native",
)
NO_FLOAT64 = Task(
    "assert x.dtype != torch.float64\nreturn self.linear(x) * 3", "torch.randn(32, 64)", LINEAR, precision="bf16"
)
STEM = Task(
    "return F.silu(self.norm(self.conv(x)))",
    "torch.randn(2, 8, 6, 6)",
    "self.conv = nn.Conv2d(8, 16, 3, bias=False)\nself.norm = nn.BatchNorm2d(16)",
    precision="bf16",
    mode="eval",
)

ONE_PASS = """
mean = x.mean(1, keepdim=True)
return (x - mean) * ((x * x).mean(1, keepdim=True) - mean * mean + 1e-5).rsqrt() * self.norm.weight + self.norm.bias
"""
ONLINE_SOFTMAX = """
first, top = x[:, :50].amax(1, keepdim=True), x.amax(1, keepdim=True)
total = (x[:, :50] - first).exp().sum(1, keepdim=True) * (first - top).exp() + (x[:, 50:] - top).exp().sum(1, keepdim=True)
return (x - top).exp() / total
"""
ONE_BY_ONE = "y = (x[:, None] * self.linear.weight).cumsum(2)[..., -1] + self.linear.bias\n"
FOLDED = """
scale = self.norm.weight.float() * (self.norm.running_var.float() + 1e-5).rsqrt()
weight = (self.conv.weight * scale[:, None, None, None]).bfloat16().float()
half = F.conv2d(x.float(), weight, self.norm.bias - self.norm.running_mean * scale) / 2
return (half + half * half.tanh().half()).bfloat16()
"""

# name: (task, forward, part of the first objection)
WRONG = {
    "an error beside a mask's fill value": (MASKED_SCORES, "return (self.linear(x) * 1.01).masked_fill(m, -1e9).log_softmax(1)", "values around it"),
    "a fully masked row": (MASKED_SOFTMAX, MASKED_SOFTMAX.forward + " * ~m.all(1, keepdim=True)", "fully masked"),
    "a mask of ones ignored": (ONES_AS_MASK, "return x.clone()", "fully masked"),
    "a maximum that starts from 0": (ROW_MAXIMUM, "return x.amax(1).clamp_min(0)", "all-negative"),
    "a maximum that starts from fp16's lowest": (ROW_MAXIMUM, "return x.amax(1).clamp_min(-65504)", "all-negative"),
    "softmax whose maximum starts from 0": (SOFTMAX, "e = (x - x.amax(1, keepdim=True).relu()).exp()\nreturn e / e.sum(1, keepdim=True)", "all-negative"),
    "online softmax that cannot begin with -inf": (SOFTMAX, ONLINE_SOFTMAX, "masked inputs"),
    "the last of equal maxima": (ARGMAX, "return 49 - x.flip(1).argmax(1)", "tied"),
    "one maximum from each block": (TOP_VALUES, "return x.view(2, -1, 2).amax(2).topk(2).values", ""),
    "variance from the mean of squares": (NORM, ONE_PASS, "large-mean"),
    "variance from the mean of squares, after a bias": (LINEAR_NORM, "x = self.linear(x)" + ONE_PASS, "shifted biases"),
    "an exp() that overflows behind a norm": (NORM_SILU, "x = self.norm(x)\nreturn x * x.exp() / (1 + x.exp())", "large scales"),
    "an explicit cast left out": (ROUND_TRIP, "return x * 3 + 1", "relative error"),
    "an explicit cast that truncates": (ROUND_TRIP, "return ((x * 3).view(torch.int32) & -65536).view(torch.float32) + 1", "relative error"),
    "fp8 under autocast": (AUTOCAST, "return self.linear(x.to(torch.float8_e4m3fn).float()).bfloat16()", "relative error"),
    "tanh to 11 bits in fp32": (SATURATED, "return (self.linear(x) / 2).tanh().half().float() / 2 + 0.5", "relative error"),
}  # fmt: skip

RIGHT = {
    "another order of sums beside a mask's fill value": (MASKED_SCORES, ONE_BY_ONE + "return y.masked_fill(m, -1e9).log_softmax(1)"),
    "another order of sums in rows of uneven size": (UNEVEN_ROWS, ONE_BY_ONE + "return y"),
    "another order among equal values in topk": (TOP_INDICES, "return 63 - x.flip(1).sort(descending=True, stable=True).indices[:, :3]"),
    "a saturated sigmoid through tanh": (SATURATED, "return (self.linear(x) / 2).tanh() / 2 + 0.5"),
    "a few values that a cast rounds the other way": (QUANTISED, "return self.linear((x * 0.333333).half().float())"),
    "a cast to the working type left out": (UPCAST, "return (x.float() * 3.3).bfloat16()"),
    "fp32 under autocast": (AUTOCAST, "return self.linear(x).bfloat16()"),
    "bf16 inputs beside fp32 weights": (MIXED, "return (self.linear(x.float()) + torch.rand_like(x)[:, :48]).bfloat16()"),
    "bf16 with no truth in float64": (NO_FLOAT64, "return (F.linear(x.float(), self.linear.weight.float(), self.linear.bias.float()) * 3).bfloat16()"),
    "a folded batch norm and tanh to 11 bits in bf16": (STEM, FOLDED),
}  # fmt: skip


@cache
def trials_of(task):
    reference = Reference(task.problem, task.settings, Device())
    return reference, Trials(reference, 2**30)


@torch.no_grad()
def first_objection(task, forward):
    reference, trials = trials_of(task)
    module = {}
    exec(task.candidate(forward), module)
    model = policy.construct(module["ModelNew"], [], 0, task.settings)
    for trial, (wanted,) in trials:
        model.load_state_dict(trials.weights(trial))
        inputs = trials.inputs(trial)
        policy.seed_everything(trial.call_seed)
        (got,), _ = flatten(model(*inputs))
        if wanted.objection(got):
            wanted, found = SecondLook(reference, trials, trial, 0).reconsider(got, wanted)
            if not wanted.admits(found):
                return f"{trial.name}: {wanted.describe(got, found)}"
    return None


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_is_found(name):
    task, forward, reason = WRONG[name]
    objection = first_objection(task, forward)
    assert objection and reason in objection


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    task, forward = RIGHT[name]
    assert first_objection(task, forward) is None
    assert not {"the problem's own inputs", "signed inputs"} & trials_of(task)[1].left_out.keys()
