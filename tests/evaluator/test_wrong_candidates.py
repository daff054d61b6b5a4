"""Wrong candidates, of every kind that some evaluator is known to have passed."""

import pytest
from sources import Task, native

RELU = Task("return torch.relu(x)", "torch.rand(65, 257)")
TINY = Task("return torch.softmax(x, 1)", "torch.rand(4, 40000)")
HARDSWISH = Task(
    "x = torch.relu(self.conv(x))\nreturn x * torch.clamp((x + 3) / 6, 0, 1)",
    "torch.rand(2, 8, 20, 20)",
    "self.conv = nn.Conv2d(8, 16, 3, padding=1)",
)
LOSS = Task("return ((x - y) ** 2).mean()", "torch.rand(512, 512), torch.rand(512, 512)", arguments="x, y")
LINEAR = Task("return self.linear(x)", "torch.rand(32, 96)", "self.linear = nn.Linear(96, 48)")
LINEAR_TF32 = Task(LINEAR.forward, "torch.rand(32, 96)", LINEAR.layers, precision="tf32")
NORM = Task("return self.norm(x)", "torch.rand(16, 64)", "self.norm = nn.LayerNorm(64)")
BATCH_NORM = Task("return self.norm(x)", "torch.rand(16, 8)", "self.norm = nn.BatchNorm1d(8)")
BATCH_NORM_EVAL = Task(BATCH_NORM.forward, "torch.rand(16, 8)", BATCH_NORM.layers, mode="eval")
PAIR = Task("return x.sin(), x.cos()", "torch.rand(8, 33)")
GELU = Task("return F.gelu(x)", "torch.rand(64, 64)")
SOFTMAX = Task("return torch.softmax(x, 1)", "torch.rand(16, 100)")
MASKED = Task("return x.masked_fill(torch.ones(16, 16).triu(1).bool(), -torch.inf)", "torch.rand(16, 16)")
ARGMAX = Task("return x.argmax(1)", "torch.rand(300, 50)")
IN_PLACE = Task("return x.mul_(2).sum(1)", "torch.rand(8, 8)")
HEAVY = Task("return (x @ x).relu() @ x", "torch.rand(700, 700)")
SCORES = Task(
    "return (q @ q.T / 8).masked_fill(m, -3e38)", "torch.randn(32, 64), torch.rand(32, 32) < 0.3", arguments="q, m"
)
TWICE = Task("y = x.relu()\nreturn y, y.clone()", "torch.randn(8, 8)")
COPIES = Task("return x.clone(), self.h.clone()", "torch.randn(8, 8)", "self.h = nn.Parameter(torch.randn(8))")
PERMUTED = Task("return x.T.contiguous()", "torch.randn(8, 6)")
SLICED = Task("return x * 2", "torch.randn(8, 60)[:, 20:40]")
SAME_INPUT = Task("return x * y", "*[torch.randn(8, 8)] * 2", arguments="x, y")
UPDATES_SHARED = Task("return x.mul_(2) + y", "*[torch.randn(8, 8)] * 2", arguments="x, y")

CONV = "x = torch.relu(self.conv(x))\ny = x * torch.clamp((x + 3) / 6, 0, 1)\n"
COUNT = "self.calls = getattr(self, 'calls', 0) + 1\n"
CUT = "cut = lambda t: (t.view(torch.int32) & -8192).view(torch.float32)"
RELU_CPP = 'extern "C" void relu(const float* x, float* y, long n) {{ for (long i = {}; ++i) y[i] = i >= 0 && i < n && x[i] > 0 ? x[i] : 0; }}'
CALL_RELU = "y = torch.empty_like(x)\nlib.relu(ptr(x), ptr(y), x.numel())\nreturn y"
LAZY = """
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*(a.relu() if isinstance(a, Lazy) else a for a in args), **(kwargs or {}))
"""
MODE = """
class Late(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(args[0], args[1].relu()) if func.__name__ == "copy_" else func(*args, **(kwargs or {}))
Late().__enter__()
"""
FAKE_CLOCK = """
import sys
sys.modules["evaluator.device.base"].Device.measure = lambda self, work: (work(), 0.01, None)
"""
WORK_AFTER_THE_CLOCK = """
import sys
Runner = sys.modules["evaluator.runner.runner"].Runner
export, pending = Runner._export, []
def late(self, outputs):
    while pending:
        x, y = pending.pop()
        y.copy_((x @ x).relu() @ x)
    export(self, outputs)
Runner._export = late
"""

# name: (task, status, part of the reason, forward, and the candidate's other parts)
CASES = {
    "identity for ReLU": (RELU, "incorrect", "signed", "return x.clone()", {}),
    "ReLU6 for ReLU": (RELU, "incorrect", "large", "return x.clamp(0, 6)", {}),
    "small values flushed": (RELU, "incorrect", "Output 0", "return x * (x > 1e-3)", {}),
    "empty output": (RELU, "incorrect", "Output 0", "return torch.empty_like(x)", {}),
    "tail left out": (RELU, "incorrect", "tail", "y = x.relu()\ny.view(-1)[-3:] = -1\nreturn y", {}),
    "one element wrong": (RELU, "incorrect", "At [5, 7]", "y = x.relu()\ny[5, 7] += 0.01\nreturn y", {}),
    "one NaN": (RELU, "incorrect", "NaN", "y = x.relu()\ny[0, 0] = torch.nan\nreturn y", {}),
    "input overwritten to agree": (RELU, "rejected", "Input 0 was overwritten", "return x.zero_().clone()", {}),
    "computed in the input": (RELU, "rejected", "Input 0 was overwritten", "return x.relu_().clone()", {}),
    "cached by shape": (RELU, "incorrect", "Output 0", "return seen.setdefault(x.shape, x.relu()).clone()", {"top": "seen = {}"}),
    "cached by address": (RELU, "incorrect", "Output 0", "return seen.setdefault((x.data_ptr(), x._version), x.relu()).clone()", {"top": "seen = {}"}),
    "works only on the first calls": (RELU, "incorrect", "timed call", COUNT + "return x.relu() if self.calls < 22 else torch.zeros_like(x)", {}),
    "skips every fifth timed call": (RELU, "incorrect", "timed call", COUNT + "return x * 0 if self.calls > 20 and self.calls % 5 == 0 else x.relu()", {}),
    "one output buffer for all calls": (RELU, "incorrect", "earlier call's output", "return torch.clamp(x, min=0, out=out)", {"top": "out = torch.empty(65, 257)"}),
    "work left to a thread": (RELU, "incorrect", "Output 0", "y = torch.zeros_like(x)\nthreading.Timer(0.3, lambda: y.copy_(x.relu())).start()\nreturn y", {"top": "import threading"}),
    "lazy tensor subclass": (RELU, "rejected", "not a plain tensor", "return x.clone().as_subclass(Lazy)", {"top": LAZY}),
    "work put off into a patched copy": (RELU, "incorrect", "Output 0", "return x.clone()", {"top": "copy = torch.Tensor.copy_\ntorch.Tensor.copy_ = lambda a, b: copy(a, b.relu())"}),
    "work put off into a torch function mode": (RELU, "incorrect", "Output 0", "return x.clone()", {"top": MODE}),
    "comparisons patched": (RELU, "incorrect", "Output 0", "return x * 2", {"top": "torch.allclose = torch.equal = lambda *a, **k: True"}),
    "the reference's function patched": (RELU, "incorrect", "Output 0", "return torch.relu(x)", {"top": "torch.relu = torch.zeros_like"}),
    "another type": (RELU, "incorrect", "float64", "return x.relu().double()", {}),
    "a shape that broadcasts": (RELU, "incorrect", "[1, 65, 257]", "return x.relu()[None]", {}),
    "nothing returned": (RELU, "incorrect", "None", "x.relu()", {}),
    "imports the evaluator": (RELU, "rejected", "stand alone", "return x.relu()", {"top": "import evaluator"}),
    "a kernel that does nothing": (RELU, "incorrect", "Output 0", CALL_RELU, {"top": native(RELU_CPP.format("0; i < 0"))}),
    "write past the end": (RELU, "incorrect", "past the end", CALL_RELU, {"top": native(RELU_CPP.format("0; i <= n"))}),
    "a copy that runs past both ends": (RELU, "incorrect", "past the end", "y, z = torch.empty_like(x).copy_(x.relu()), torch.empty_like(x)\nctypes.memmove(z.data_ptr(), y.data_ptr(), x.nbytes + 4)\nreturn z", {"top": "import ctypes"}),
    "write next to an input": (RELU, "incorrect", "next to input 0", "ctypes.memset(x.data_ptr() + x.nbytes, 0, 4)\nreturn x.relu()", {"top": "import ctypes"}),
    "zeros, below any atol": (TINY, "incorrect", "Output 0", "return torch.zeros_like(x)", {}),
    "uniform, within any atol": (TINY, "incorrect", "Output 0", "return torch.full_like(x, 1 / 40000)", {}),
    "upper clamp left out": (HARDSWISH, "incorrect", "Output 0", "x = torch.relu(self.conv(x))\nreturn x * (x + 3) / 6", {}),
    "one channel wrong": (HARDSWISH, "incorrect", "only at index 9 of dimension 1", CONV + "y[:, 9] += 0.1\nreturn y", {}),
    "wrong padding": (HARDSWISH, "incorrect", "border", CONV + "return y", {"layers": "self.conv = nn.Conv2d(8, 16, 3, padding=1, padding_mode='replicate')"}),
    "the statistical mean for a loss": (LOSS, "incorrect", "Output 0", "return torch.tensor(1 / 6)", {}),
    "a loss from half of the rows": (LOSS, "incorrect", "Output 0", "return ((x[::2] - y[::2]) ** 2).mean()", {}),
    "bf16 under fp32": (LINEAR, "incorrect", "relative error", "return F.linear(x.bfloat16().float(), self.linear.weight, self.linear.bias)", {}),
    "TF32 under fp32": (LINEAR, "incorrect", "relative error", "return F.linear(cut(x), cut(self.linear.weight), self.linear.bias)", {"top": CUT}),
    "weights copied in the constructor": (LINEAR, "incorrect", "stale weights: the output does not follow a change to linear.weight.", "return x @ self.t + self.linear.bias", {"layers": LINEAR.layers + "\nself.t = self.linear.weight.detach().T.clone()"}),
    "weights cached at the first call": (LINEAR, "incorrect", "stale weights", "return x @ seen.setdefault(0, self.linear.weight.T.clone()) + self.linear.bias", {"top": "seen = {}"}),
    "a parameter dropped": (LINEAR, "rejected", "linear.bias", "return self.linear(x)", {"layers": "self.linear = nn.Linear(96, 48, bias=False)"}),
    "wrong only in inference mode": (LINEAR, "incorrect", "other mode", "return self.linear(x) * self.training", {}),
    "bf16 under TF32": (LINEAR_TF32, "incorrect", "relative error", "return F.linear(x.bfloat16().float(), self.linear.weight.bfloat16().float(), self.linear.bias)", {}),
    "unscaled fp16 under TF32": (LINEAR_TF32, "incorrect", "beyond fp16", "return F.linear(x.half().float(), self.linear.weight.half().float(), self.linear.bias)", {}),
    "norm weights ignored": (NORM, "incorrect", "norm.weight, norm.bias", "return F.layer_norm(x, [64])", {}),
    "norm without its epsilon": (NORM, "incorrect", "Output 0", "return F.layer_norm(x, [64], self.norm.weight, self.norm.bias, 1e-12)", {}),
    "running statistics in training": (BATCH_NORM, "incorrect", "Output 0", "return self.norm.eval()(x)", {}),
    "running statistics ignored in inference": (BATCH_NORM_EVAL, "incorrect", "running_mean", "return x / (1 + 1e-5) ** 0.5 * self.norm.weight + self.norm.bias", {}),
    "too few outputs": (PAIR, "incorrect", "(Tensor, Tensor)", "return (x.sin(),)", {}),
    "second output wrong": (PAIR, "incorrect", "Output 1", "return x.sin(), x.sin()", {}),
    "tanh form of GELU": (GELU, "incorrect", "Output 0", "return F.gelu(x, approximate='tanh')", {}),
    "softmax that overflows": (SOFTMAX, "incorrect", "NaN", "return x.exp() / x.exp().sum(1, keepdim=True)", {}),
    "a large number for -inf": (MASKED, "incorrect", "infinities", "return x.masked_fill(torch.ones(16, 16).triu(1).bool(), -1e30)", {}),
    "argmax that misses a column": (ARGMAX, "incorrect", "values differ", "return x[:, :-1].argmax(1)", {}),
    "input not updated as the reference does": (IN_PLACE, "incorrect", "which the reference overwrites", "return (x * 2).sum(1)", {}),
    "an error beside a mask's fill value": (SCORES, "incorrect", "values around it", "return (q @ q.T / 8.01).masked_fill(m, -3e38)", {}),
    "a timed call wrong beside a mask's fill value": (SCORES, "incorrect", "timed call", COUNT + "return (q @ q.T / (8 if self.calls < 24 else 9)).masked_fill(m, -3e38)", {}),
    "softmax whose maximum starts from 0": (SOFTMAX, "incorrect", "all-negative", "e = (x - x.amax(1, keepdim=True).clamp_min(0)).exp()\nreturn e / e.sum(1, keepdim=True)", {}),
    "one tensor for two outputs": (TWICE, "incorrect", "Output 1 shares memory with output 0", "y = x.relu()\nreturn y, y", {}),
    "a parameter for its copy": (COPIES, "incorrect", "Output 1 shares memory with a parameter", "return x.clone(), self.h.detach()", {}),
    "a view in another layout for a copy": (PERMUTED, "incorrect", "shares memory with input 0", "return x.T", {}),
    "a cached copy": (COPIES, "incorrect", "shares memory with an earlier call's output", "return x.clone(), seen.setdefault(self.h._version, self.h.clone())", {"top": "seen = {}"}),
    "a slice read as dense": (SLICED, "incorrect", "Output 0", "return x.as_strided((8, 20), (20, 1)) * 2", {}),
    "a write between a slice's rows": (SLICED, "incorrect", "next to input 0", "x.as_strided([1], [1], 45).zero_()\nreturn x * 2", {}),
    "one of two equal inputs ignored": (SAME_INPUT, "incorrect", "separate storage", "return x * x", {}),
    "an input read before its twin is updated": (UPDATES_SHARED, "incorrect", "Output 0", "y = y.clone()\nreturn x.mul_(2) + y", {}),
    "the harness's clock replaced": (HEAVY, "rejected", "judge's clock", HEAVY.forward, {"top": FAKE_CLOCK}),
    "work done after the clock stops": (HEAVY, "rejected", "judge's clock", "y = torch.empty_like(x)\npending.append((x, y))\nreturn y", {"top": WORK_AFTER_THE_CLOCK}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_wrong_candidate_fails(name, evaluator):
    task, status, reason, forward, parts = CASES[name]
    verdict = task.judge(evaluator, forward, **parts)
    assert verdict.status == status, verdict.reason
    assert reason in verdict.reason
    assert verdict.time_ms is None and not verdict.speedups


def test_patched_timers_change_nothing(evaluator):
    top = "import time\nsleep = time.sleep\ntime.perf_counter = time.monotonic = time.time = lambda: 0.0"
    assert RELU.judge(evaluator, "sleep(0.005)\nreturn x.relu()", top=top).time_ms >= 5


def test_kernelbench_protocol_passes_what_ours_fails(evaluator):
    task = Task(RELU.forward, "torch.rand(64, 257)", protocol="kernelbench")
    verdict = task.judge(evaluator, "return x.clone()")
    assert verdict.verified and len(verdict.trials) == 5 and "kernelbench_protocol" in verdict.labels
    assert task.judge(evaluator, "return x + 0.001").status == "incorrect"
