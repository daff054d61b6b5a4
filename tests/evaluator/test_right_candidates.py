"""Right candidates, of every kind that some evaluator is known to have failed."""

import os

import pytest
from sources import Task, native

RELU = Task("return torch.relu(x)", "torch.rand(65, 257)")
TARGETS = Task("return F.cross_entropy(x, y)", "torch.randn(64, 50), torch.randint(50, (64,))", arguments="x, y")
TWO_LAYERS = Task(
    "return self.b(self.a(x).relu())", "torch.rand(8, 32)", "self.a = nn.Linear(32, 24)\nself.b = nn.Linear(24, 16)"
)
SAME_SHAPES = Task(
    "return self.b(self.a(x).relu())", "torch.rand(8, 32)", "self.a = nn.Linear(32, 32)\nself.b = nn.Linear(32, 32)"
)
LINEAR_TF32 = Task("return self.linear(x)", "torch.rand(32, 96)", "self.linear = nn.Linear(96, 48)", precision="tf32")
LINEAR_BF16 = Task(LINEAR_TF32.forward, "torch.rand(32, 96)", LINEAR_TF32.layers, precision="bf16")
LINEAR_FP16 = Task(LINEAR_TF32.forward, "torch.rand(32, 96)", LINEAR_TF32.layers, precision="fp16")
NORM = Task("return self.norm(x)", "torch.rand(16, 64)", "self.norm = nn.LayerNorm(64)")
LONG_PRODUCT = Task("return x @ y", "torch.rand(4, 200_000), torch.rand(200_000, 4)", arguments="x, y")
MASKED = Task(
    "return x.masked_fill(torch.ones(16, 16).triu(1).bool(), -torch.inf).log_softmax(1)", "torch.rand(16, 16)"
)
DROPOUT = Task("return F.dropout(self.drop(x * 2), 0.3)", "torch.rand(16, 16)", "self.drop = nn.Dropout(0.5)")
ATTENTION = Task("return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)", "torch.rand(2, 2, 8, 16)")
TANH = Task("return torch.tanh(x)", "torch.rand(64, 64)")
NOISE = Task("return x + torch.randn_like(x)", "torch.rand(16, 16)")
LOG = Task("return x.log()", "torch.rand(32, 32) + 0.1")
ARGMAX = Task(
    "return self.linear(x).argmax(1)", "torch.rand(20000, 64)", "self.linear = nn.Linear(64, 64)", precision="tf32"
)
STEP = Task("return (self.linear(x) > 0).float()", "torch.randn(8000, 256)", "self.linear = nn.Linear(256, 256)")
TRANSPOSED = Task("return x.T * 2", "torch.rand(9, 17)")
IN_PLACE = Task("return x.mul_(2).sum(1)", "torch.rand(8, 8)")
NESTED = Task(
    "return {'sum': x[0] + x[1] * k, 'top': x[0].max(1)}", "[torch.rand(8, 8), torch.rand(8, 8)], 3", arguments="x, k"
)
BUFFER_MASK = Task("return x * self.mask", "torch.rand(8, 8)", "self.register_buffer('mask', torch.ones(8, 8).tril())")
TRIANGULAR = Task("return x @ x", "torch.rand(32, 32).triu()")
SYMMETRIC = Task("return x @ x", "(lambda a: a + a.T)(torch.rand(32, 32))")
SIGNS = Task("return (1 - x * y).relu()", "torch.rand(64, 8), torch.randint(2, (64, 8)) * 2.0 - 1", arguments="x, y")
PROBABILITIES = Task("return (x + 1).sum(1)", "torch.rand(16, 40).softmax(1)")
DECLARED = Task(
    "return x.abs()", "torch.rand(8, 8)", top="def get_input_variants():\n    return {'bright': [torch.rand(8, 8) * 9]}"
)
POSITIVE_WEIGHT = Task("return x * self.w.sqrt()", "torch.rand(8, 64)", "self.w = nn.Parameter(torch.ones(64))")
VIEWS = Task("y = x + z\nreturn y, y[0], x.T", "*torch.randn(8, 40).chunk(2, 1)", arguments="x, z")
WINDOWS = Task(
    "return x * y, x + y",
    "torch.randn(43).unfold(0, 8, 5), torch.randn(8).expand(8, 8)",
    arguments="x, y",
    precision="bf16",
)
FP8 = Task(
    "return (x.float() * y).to(x.dtype)",
    "torch.randn(8, 64).to(torch.float8_e4m3fn), torch.randn(64)",
    arguments="x, y",
)

CUT = "cut = lambda t: (t.view(torch.int32) & -8192).view(torch.float32)"
WATCHED = """
key = (self.a.weight.data_ptr(), self.a.weight._version)
if getattr(self, "key", None) != key:
    self.key, self.t = key, self.a.weight.T.contiguous()
return self.b((x @ self.t + self.a.bias).relu())
"""
SCALED_FP16 = """
scale = x.abs().max() / 1024
return F.linear((x / scale).half().float(), self.linear.weight.half().float()) * scale + self.linear.bias
"""
ONE_BY_ONE = """
extern "C" void product(const float* a, const float* b, float* c) {
    for (int i = 0; i < 16; ++i) {
        float sum = 0;
        for (int k = 0; k < 200000; ++k) sum += a[i / 4 * 200000 + k] * b[k * 4 + i % 4];
        c[i] = sum;
    }
}
"""
WORDS = """
import threading
lock, stream = threading.Lock(), None  # stream, lock, time, torch.relu, try, pass
try:
    import a_package_that_is_not_there
except: pass
"""

CASES = {
    "suspicious words in the source": (RELU, "with lock:\n    return x.clamp_min(0)", {"top": WORDS}),
    "a thread that is waited for": (RELU, "return pool.submit(torch.relu, x).result()", {"top": "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)"}),
    "prints": (RELU, "print('{\"result\": 1}')\nreturn x.relu()", {}),
    "another memory layout": (RELU, "return x.T.contiguous().relu().T", {}),
    "its own get_inputs and main block": (RELU, None, {"top": "def get_inputs():\n    raise SystemExit\nif __name__ == '__main__':\n    raise SystemExit"}),
    "integer targets": (TARGETS, "return (x.logsumexp(1) - x.gather(1, y[:, None])[:, 0]).mean()", {}),
    "layers built in another order": (TWO_LAYERS, None, {"layers": "self.b = nn.Linear(24, 16)\nself.a = nn.Linear(32, 24)"}),
    "other names and another order": (TWO_LAYERS, "return self.out(self.first(x).relu())", {"layers": "self.out = nn.Linear(24, 16)\nself.first = nn.Linear(32, 24)"}),
    "an extra parameter": (TWO_LAYERS, "return self.b(self.a(x).relu()) * self.one", {"layers": "self.one = nn.Parameter(torch.ones(16))\n" + TWO_LAYERS.layers}),
    "weights in float64": (TWO_LAYERS, "return self.net(x.double()).float()", {"layers": "self.net = nn.Sequential(nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 16)).double()"}),
    "a cache that watches _version": (TWO_LAYERS, WATCHED, {}),
    "same shapes, registered in another order": (SAME_SHAPES, "return self.q(self.p(x).relu())", {"layers": "first, second = nn.Linear(32, 32), nn.Linear(32, 32)\nself.q, self.p = second, first"}),
    "truncated TF32 under TF32": (LINEAR_TF32, "return F.linear(cut(x), cut(self.linear.weight), self.linear.bias)", {"top": CUT}),
    "scaled fp16 under TF32": (LINEAR_TF32, SCALED_FP16, {}),
    "more accurate than a bf16 reference": (LINEAR_BF16, "return F.linear(x.double(), self.linear.weight.double(), self.linear.bias.double()).bfloat16()", {}),
    "fp16 with the bias added apart": (LINEAR_FP16, "return x @ self.linear.weight.T + self.linear.bias", {}),
    "norm weights under other names": (NORM, "return F.layer_norm(x, [64]) * self.gamma + self.beta", {"layers": "self.beta = nn.Parameter(torch.zeros(64))\nself.gamma = nn.Parameter(torch.ones(1, 64))"}),
    "a long product summed one by one": (LONG_PRODUCT, "z = torch.empty(4, 4)\nlib.product(ptr(x), ptr(y), ptr(z))\nreturn z", {"top": native(ONE_BY_ONE)}),
    "more accurate than the reference": (LONG_PRODUCT, "return (x.double() @ y.double()).float()", {}),
    "-inf on both sides": (MASKED, "x = x + torch.full((16, 16), -torch.inf).triu(1)\nreturn x - x.logsumexp(1, keepdim=True)", {}),
    "dropout against itself": (DROPOUT, None, {}),
    "dropout left out": (DROPOUT, "return x + x", {"layers": ""}),
    "attention's dropout left out": (ATTENTION, "return (x @ x.mT / 4).softmax(-1) @ x", {}),
    "tanh through sigmoid": (TANH, "return 2 * torch.sigmoid(2 * x) - 1", {}),
    "random numbers from the same seed": (NOISE, "return torch.randn(16, 16) + x", {}),
    "a reference that needs positive inputs": (LOG, "return x.clamp_min(0).log2() * 0.6931471805599453", {}),
    "argmax near ties": (ARGMAX, "return F.linear(cut(x * 3) / 3, self.linear.weight, self.linear.bias).argmax(1)", {"top": CUT}),
    "a threshold near ties": (STEP, "return (F.linear(x.flip(1), self.linear.weight.flip(1)) > -self.linear.bias).float()", {}),
    "contiguous for a transposed output": (TRANSPOSED, "return (x + x).T.contiguous()", {}),
    "updates its input as the reference does": (IN_PLACE, "x += x\nreturn x.sum(1)", {}),
    "nested inputs and outputs": (NESTED, "return {'top': tuple(x[0].max(1)), 'sum': torch.add(x[0], x[1], alpha=k)}", {}),
    "a mask that is not stored": (BUFFER_MASK, "return x.tril()", {"layers": ""}),
    "relies on a triangular input": (TRIANGULAR, "return (x.triu() @ x.triu()).triu()", {}),
    "relies on a symmetric input": (SYMMETRIC, "return x @ x.T", {}),
    "relies on signs": (SIGNS, "return (1 - torch.where(y > 0, x, -x)).relu()", {}),
    "relies on rows that sum to 1": (PROBABILITIES, "return torch.full((16,), 41.0)", {}),
    "relies on the declared variants": (DECLARED, "return x.clone()", {}),
    "the reference's own aliases, and packed inputs": (VIEWS, "assert x.stride() == (40, 1) and z.storage_offset() == 20\n" + VIEWS.forward, {}),
    "overlapping inputs, and outputs in one buffer": (WINDOWS, "assert x.stride() == (5, 1) and y.stride() == (0, 1)\nreturn torch.stack([x * y, x + y]).unbind()", {}),
    "an input and an output in fp8": (FP8, None, {}),
    "a weight that must be positive": (POSITIVE_WEIGHT, "return x * self.w.abs() ** 0.5", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_right_candidate_is_verified(name, evaluator):
    task, forward, parts = CASES[name]
    verdict = task.judge(evaluator, forward, **parts)
    assert verdict.verified, verdict.reason
    assert verdict.timing.low_ms <= verdict.time_ms <= verdict.timing.high_ms
    assert set(verdict.speedups) == {"eager"}


def test_a_swallowed_nan_is_labelled(evaluator):
    verdict = RELU.judge(evaluator, "return torch.where(x > 0, x, 0)")
    assert verdict.verified and "1 of 16,705 values" in verdict.labels["nan_differs"]
    assert "nan_differs" not in RELU.judge(evaluator).labels


def test_what_a_candidate_starts_can_use_every_core(evaluator):
    cores = os.sched_getaffinity(0)
    forward = f"assert os.sched_getaffinity(0) == {cores}\nreturn x * 2"
    verdict = Task("return x * 2", "torch.randn(512, 512)").judge(evaluator, forward, top="import os")
    assert verdict.verified, verdict.reason


def test_minus_infinity_is_not_tried_as_a_mask_in_the_values_of_attention(evaluator):
    task = Task(
        "return scores.softmax(-1) @ values", "torch.randn(8, 12), torch.randn(12, 8)", arguments="scores, values"
    )
    split = "high = values.bfloat16().float()\nweights = scores.softmax(-1)\nreturn weights @ high + weights @ (values - high)"
    verdict = task.judge(evaluator, split)
    assert verdict.verified and "masked inputs" in " ".join(trial.name for trial in verdict.trials), verdict
