"""One candidate, judged over a range of sizes."""

import math

import pytest
from sources import CPU, GPU, Task, native

from agent.search.sizing import fit_to_cpu
from evaluator import ProblemError, Verdict
from evaluator.judge.size_choice import SizeChooser
from evaluator.judge.sizes import ran_own_kernels
from evaluator.source.axes import axes_of
from evaluator.verdict import KernelTime

RANGES = 'rows = 8\ncolumns = 32\nAXES = {"rows": (1, 40), "columns": (2, 70)}\n'
ROW_MAXIMUM = Task(
    "return x.amax(1) * self.scale",
    "torch.rand(rows, columns)",
    "self.scale = nn.Parameter(torch.ones(()))",
    top=RANGES,
)
KERNEL = native("""
    extern "C" void row_maximum(const float* x, float* out, int rows, int columns, float scale) {
        for (int row = 0; row < rows; ++row) {
            float most = x[row * columns];
            for (int i = 1; i < columns; ++i) if (!(x[row * columns + i] <= most) && most == most) most = x[row * columns + i];
            out[row] = most * scale;
        }
    }
""")


def test_a_right_kernel_is_credited_only_where_it_runs(evaluator):
    forward = """
        if len(x) == 1:
            return x.amax(1) * self.scale
        out = x.new_empty(len(x))
        lib.row_maximum(ptr(x := x.contiguous()), ptr(out), *x.shape, ctypes.c_float(self.scale.item()))
        return out
    """
    verdict = ROW_MAXIMUM.judge(evaluator, forward, top=KERNEL)
    assert verdict.verified, verdict.reason
    stated, *others = verdict.sizes
    assert (stated.values, stated.timing) == ({"rows": 8, "columns": 32}, verdict.timing)
    by_size = {tuple(size.values.values()): size for size in others}
    assert {(1, 2), (40, 70), (1, 70), (40, 2), (33, 17), (31, 63)} <= by_size.keys()
    assert all(size.own_kernels == (rows > 1) for (rows, _), size in by_size.items())
    assert {values for values, size in by_size.items() if size.timing} == {(33, 17), (40, 70)}
    assert list(by_size[40, 70].baselines) == ["eager"]
    assert "rows=1, columns=2" in verdict.labels["falls_back"]
    assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict


@pytest.mark.parametrize(
    ("forward", "status", "reason"),
    [
        ("return x.reshape(8, 32).amax(1) * self.scale", "crashed", "At rows=33, columns=17"),
        ("return x[:, : max(2, x.shape[1] // 16 * 16)].amax(1) * self.scale", "incorrect", "At rows=33, columns=17"),
        ("return F.pad(x, (0, -x.shape[1] % 16)).amax(1) * self.scale", "incorrect", "At rows="),
        ("return x.amax(1).squeeze() * self.scale", "incorrect", "At rows=1, columns=2"),
        (
            "self.rows = getattr(self, 'rows', len(x))\nreturn x[: self.rows].amax(1) * self.scale",
            "incorrect",
            "At rows=33",
        ),
    ],
    ids=["a fixed shape", "a dropped tail", "a tail filled with 0", "the low end", "the first size remembered"],
)
def test_a_kernel_that_is_right_only_at_the_stated_size_fails(evaluator, forward, status, reason):
    verdict = ROW_MAXIMUM.judge(evaluator, forward)
    assert (verdict.status, verdict.reason[: len(reason)]) == (status, reason), verdict.reason


def test_deriving_weights_counts_only_in_the_unfrozen_time(evaluator):
    forward = """
        if getattr(self, "seen", None) != self.scale._version:
            self.seen = self.scale._version
            time.sleep(0.05)
        return x.amax(1) * self.scale
    """
    verdict = ROW_MAXIMUM.judge(evaluator, forward, top="import time")
    assert verdict.timing.device_ms == verdict.time_ms < 50 <= verdict.unfrozen_ms
    assert not any(size.own_kernels for size in verdict.sizes) and "falls_back" not in verdict.labels


def test_sizes_at_which_the_reference_fails_are_left_out(evaluator):
    pairs = Task("return x.view(-1, 2).sum(1)", "torch.randn(n)", top='n = 8\nAXES = {"n": (2, 64)}')
    verdict = pairs.judge(evaluator)
    assert verdict.verified and verdict.unfrozen_ms is None
    assert {2, 8, 64} <= {size.values["n"] for size in verdict.sizes}
    assert "fails in forward()" in verdict.left_out["n=33"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("torch.ones(())", "torch.ones(rows)"), "`rows`, which the model reads, depends on the axis rows"),
        (("return []", "return [columns][:1]"), r"get_init_inputs\(\) depends on the axis columns"),
    ],
)
def test_a_model_that_depends_on_an_axis_is_refused(evaluator, edit, message):
    problem = ROW_MAXIMUM.problem.of_text(ROW_MAXIMUM.problem.text.replace(*edit))
    with pytest.raises(ProblemError, match=message):
        evaluator.describe(problem, CPU)


def test_a_corner_that_is_too_large_gives_way_to_each_high_end():
    axes = {"batch": (1, 256), "height": (7, 112), "width": (7, 112)}
    chooser = SizeChooser(axes, lambda size: math.prod(size.values()) / (256 * 56 * 56))
    fixed = chooser.fixed(is_tiny=lambda size: math.prod(size.values()) < 2000)
    assert any(size["batch"] > 1 and math.prod(size.values()) < 2000 for size in fixed.others)
    assert all(any(size[name] == high for size in fixed.highest) for name, (_, high) in axes.items())
    assert all(value % 2 for value in fixed.ragged.values()) and len(set(fixed.ragged.values())) == 3
    drawn = [size for _ in range(50) for size in chooser.drawn()]
    assert len({tuple(size.values()) for size in drawn}) > 50
    for size in [*fixed.all, *drawn]:
        assert math.prod(size.values()) <= 256 * 56 * 56
        assert all(low <= size[name] <= high for name, (low, high) in axes.items())


def test_a_fallback_that_still_packs_its_weights_is_a_fallback():
    def profile(**times):
        return [KernelTime(name=name, ms=ms, own=name != "library") for name, ms in times.items()]

    stated = profile(fused=6, pack=0.1, library=4)
    assert not ran_own_kernels(profile(pack=0.1, library=4), stated)
    assert ran_own_kernels(profile(fused=0.1, library=4), stated)
    assert ran_own_kernels(profile(small=3, library=4), stated)


def test_a_large_problem_and_its_ranges_shrink_on_a_cpu(evaluator):
    top = 'batch_size = 64\nsize = 1024\nheight = width = size\nAXES = {"batch_size": (1, 256), "height": (8, 4096)}'
    large = Task("return x.relu()", "torch.randn(batch_size, 512, height, width)", top=top)
    smaller, remark = fit_to_cpu(evaluator, large.problem, CPU)
    assert evaluator.estimate(smaller, CPU).cost.cpu_seconds <= 0.04
    assert all(high < old for (_, high), old in zip(axes_of(smaller.source).values(), (256, 4096), strict=True))
    assert "the range of height to 8.." in remark
    chosen = large.problem.with_overrides({"height": 16, "AXES.height": "8..4096", "AXES.batch_size": "1..256"})
    assert fit_to_cpu(evaluator, chosen, CPU) == (chosen, None)


def test_native_precision_casts_nothing(evaluator):
    forward = 'with torch.autocast("cpu", torch.bfloat16):\n    y = self.linear(x)\nreturn y, self.norm(y.float())'
    layers = "self.linear, self.norm = nn.Linear(32, 16), nn.LayerNorm(16)"
    mixed = Task(forward, "torch.randn(24, 32).bfloat16()", layers, precision="native")
    described = evaluator.describe(mixed.problem, mixed.settings)
    types = [tensor.dtype for tensor in (*described.inputs, described.weights["linear.weight"], *described.outputs)]
    assert types == ["bfloat16", "float32", "bfloat16", "float32"]
    assert mixed.judge(evaluator, "y = self.linear(x.float())\nreturn y.bfloat16(), self.norm(y)").verified
    assert mixed.judge(evaluator, forward.replace("self.linear(x)", "self.linear(x) * 1.05")).status == "incorrect"


GPU_KERNEL = native(
    """
    __global__ void scale(const float* x, const float* gain, float* out, int n, int slack) {
        const int i = blockIdx.x * 32 + threadIdx.x;
        const float value = i < n + slack ? x[i] : 0;
        if (i < n) out[i] = value * *gain;
        else if (value == 12345.678f) out[0] = value;
    }
    extern "C" void launch(const float* x, const float* gain, float* out, int n, int slack) {
        scale<<<(n + 31) / 32, 32>>>(x, gain, out, n, slack);
    }
    """,
    "nvcc",
)


@pytest.mark.gpu
@pytest.mark.parametrize(("slack", "status"), [(0, "verified"), (31, "crashed")])
def test_memcheck_finds_a_read_past_a_ragged_end(evaluator, slack, status):
    top = 'n = 2**24\nAXES = {"n": (1, 2**25)}'
    task = Task(
        "return x * self.gain", "torch.randn(n)", "self.gain = nn.Parameter(torch.ones(()))", top=top, settings=GPU
    )
    forward = (
        f"lib.launch(ptr(x := x.clone()), ptr(self.gain), ptr(y := torch.empty_like(x)), len(x), {slack})\nreturn y"
    )
    source = task.candidate(forward, top=GPU_KERNEL)
    verdict = evaluator.evaluate(task.problem, source, GPU)
    assert verdict.verified and not verdict.fallbacks and verdict.unfrozen_ms, verdict
    verdict = evaluator.memcheck(task.problem, source, GPU, verdict)
    assert verdict.status == status, verdict.reason
    if verdict.verified:
        assert verdict.memcheck == "passed" and {"n": 33} in [size.values for size in verdict.sizes if size.memchecked]
