"""Particular graphs, and the properties of what the fuser writes."""

import re
import subprocess

import pytest
import torch
from fuser_harness import TRITON_DEVICE, check, instantiate, prepare
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import problem_text

from agent.fuser.ir.graph import Declined
from agent.fuser.ir.index import Index, flat, unflat
from agent.fuser.passes import rewrite
from agent.store import catalogue
from evaluator import Problem
from evaluator.source.overrides import constants

LANGUAGES = pytest.mark.parametrize("language", ["triton", "cpp"])
SMALL = {"batch_size": 2, "height": 6, "width": 10, "depth": 2, "length": 40, "features": 48, "hidden": 32, "heads": 2}
SMALL |= {"classes": 6, "in_features": 24, "out_features": 50, "channels": 16}
SMALL |= {"bands": 6, "capacity": 12, "kv_heads": 1, "head_size": 8, "tokens": 20, "vocabulary": 50, "patch": 2}
SMALL |= {"windows": 2, "window": 2, "shift": 1, "key_heads": 1}
IMAGE = "torch.randn(2, 6, 9, 12)"
CONV = "self.conv = nn.Conv2d(6, 8, 3, padding=1)"


def small(name):
    problem = Problem.load(catalogue.built_in()[name])
    sizes = SMALL | ({"channels": 32} if "GroupNorm(32" in problem.text or name == "swin_blocks" else {})
    return problem.with_overrides({key: value for key, value in sizes.items() if key in constants(problem.text)}).source


@LANGUAGES
@pytest.mark.parametrize("name", [name for name in catalogue.built_in() if name != "grouped_attention"])
def test_built_in_problem(name, language, tmp_path):
    assert check(small(name), tmp_path, language)


def test_attention_alone_is_declined(tmp_path):
    with pytest.raises(Declined, match="no operator that it can fuse"):
        check(small("grouped_attention"), tmp_path, "cpp")


@pytest.mark.parametrize(
    ("rule", "layers", "forward"),
    [
        ("sum moved", "self.linear = nn.Linear(12, 20)", "return (self.linear(x) * 2 + 1).sum(-1)"),
        ("sum moved", "self.conv = nn.Conv2d(6, 8, 3, 2, 2, 2)", "return self.conv(x).mean((2, 3))"),
        ("sum moved", "self.conv = nn.ConvTranspose2d(6, 8, 4, 2, 1, 1)", "return self.conv(x).mean(2).tanh()"),
        ("sum moved", CONV, "return self.conv(x).sum((0, 1)).tanh()"),
        ("sum moved", CONV + "\nself.norm = nn.GroupNorm(2, 8)", "return self.norm(self.conv(x)).mean((2, 3))"),
        ("average pool moved", CONV, "return F.avg_pool2d(self.conv(x), 3).tanh()"),
        ("increasing operator", CONV, "return F.max_pool2d(self.conv(x).tanh() * 2, 2)"),
        ("scales and biases", CONV, "return (self.conv(x) - 0.5 + 2) * 3 / 7"),
    ],
)
def test_rewrite_is_used_and_exact(rule, layers, forward, tmp_path):
    for program in check(problem_text(layers, forward, IMAGE), tmp_path, "triton"):
        assert any(name.startswith(rule) for name in program.rewrites)


@LANGUAGES
@pytest.mark.parametrize(
    ("layers", "forward"),
    [
        ("", "return F.max_pool2d(x * -2, 2)"),
        (
            "self.linear = nn.Linear(12, 12)",
            "return torch.addmm(self.linear.bias, x.view(-1, 12), self.linear.weight).tanh()",
        ),
        (
            "self.linear = nn.Linear(12, 12)",
            "return torch.addmm(x[0, 0, :1], x.view(-1, 12), self.linear.weight, beta=2).tanh()",
        ),
        ("", "y = x.relu()\ny[:, :2] += 1\nreturn y * 2"),
        ("", "y = x.mT * 2\nrow = y[0]\ny[:, 1].mul_(3).tanh_()\ny[1, 2] = 5\nreturn row + 1, y.sigmoid()"),
        (
            "",
            "y = x[1:].clone()\nreturn y.as_strided((5, 7), (20, 2), 3).tanh(), (x.mT + 1).as_strided((9,), (2,)) * 2",
        ),
        ("", "values, indices = (x + 1).max(1)\nreturn {'values': values * 2, 'both': [indices, x]}"),
        ("", "return torch.fft.rfft(x.sin()).real.tanh()"),
        ("", "return x.log().amax(1), x.log().relu(), F.max_pool2d(x.sqrt(), 2), x.log().softmax(3)"),
        ("", "return x.masked_fill(x < 0, -torch.inf).logsumexp(3), (x > 0) & (x.abs() < 1)"),
        ("self.net = nn.Sequential(nn.Conv2d(6, 6, 3, groups=2), nn.ReLU(True), nn.PReLU(6))", "return self.net(x)"),
        (CONV + "\nself.skip = nn.Conv2d(6, 8, 1)", "return (self.conv(x).relu() + self.skip(x)).tanh()"),
    ],
    ids=[
        "decreasing",
        "addmm",
        "scaled addmm",
        "slice update",
        "views of what is overwritten",
        "as_strided",
        "indices",
        "unknown operator",
        "NaNs",
        "masks",
        "groups",
        "two convolutions",
    ],
)
def test_awkward_graph(layers, forward, language, tmp_path):
    assert check(problem_text(layers, forward, IMAGE), tmp_path, language)


@LANGUAGES
@pytest.mark.parametrize(
    "forward", ["return x.softmax(1)", "return x - x.mean()", "return F.layer_norm(x + 100, x.shape[1:])"]
)
def test_long_rows(forward, language, tmp_path):
    length = {"triton": 16800, "cpp": 70000}[language]  # just long enough to be split
    (program,) = check(problem_text("", forward, f"torch.randn(1, {length}) * 8"), tmp_path, language)
    assert len(program.schedule.kernels) > 1


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_fp16_operands_are_scaled(scale, tmp_path):
    text = problem_text("self.conv = nn.Conv2d(6, 8, 3, bias=False)", "return self.conv(x).relu()", IMAGE)
    assert check(text, tmp_path, "triton", scale=scale)[0].approach == "whole chain"


@pytest.mark.gpu
def test_products_in_scaled_fp16(tmp_path):
    text = problem_text(
        "self.linear = nn.Linear(1024, 1024)", "return self.linear(x).relu()", "torch.randn(2048, 1024)"
    )
    assert check(text, tmp_path, "triton", scale=1e8)[0].approach == "fp16 products"


@pytest.mark.parametrize(("precision", "approach"), [("tf32", "fp16 products"), ("fp32", "split products")])
@pytest.mark.parametrize(
    ("width", "forward", "shape", "scale"),
    [
        (24, "self.linear(x).relu()", "5, 24", 1e8),
        (24, "self.linear(x.relu()) - self.linear.bias", "1, 24", 1e2),
        (24, "x + self.linear(F.gelu(self.linear(F.layer_norm(x, [24]).view(-1, 24)))).view_as(x)", "2, 5, 24", 1),
        (8, "self.linear(x.mean(-1))", "3, 8, 5", 1),
        (16392, "self.linear(x.tanh())", "1, 16392", 1),
    ],
    ids=["large values", "one row", "after a norm", "after a mean", "long rows"],
)
def test_products_on_tensor_cores(precision, approach, width, forward, shape, scale, tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "_SMALLEST_GEMM", 0)
    if TRITON_DEVICE == "cpu":  # where torch has no product that widens
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype=None, mm=torch.mm: mm(a.to(out_dtype), b.to(out_dtype)))
    text = problem_text(f"self.linear = nn.Linear({width}, 24)", f"return {forward}", f"torch.randn({shape})")
    assert check(text, tmp_path, "triton", scale=scale, precision=precision)[0].approach == approach


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layers", "forward"),
    [("", "return x.relu() + 1"), ("self.conv = nn.Conv1d(16, 16, 1)", "return self.conv(x).relu()")],
)
@torch.no_grad()
def test_indexing_holds_past_two_billion_elements(layers, forward, tmp_path):
    text = problem_text(layers, forward, "torch.randn(2100, 16, 2**16, device='cuda')")
    model, arguments, (x,), programs = prepare(text, tmp_path, "triton")
    got = instantiate(programs[0], model, arguments, tmp_path)(x)[-2:].clone()
    torch.testing.assert_close(got, model(x[-2:]), atol=0.02, rtol=0)
    del x, programs
    torch.cuda.empty_cache()


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="a GPU runs the real thing")
def test_large_tensors_get_64_bit_indices(tmp_path):
    text = problem_text("", "return x.relu() + 1", "torch.zeros(1).expand(2**16, 2**15 + 1)")
    assert "tl.program_id(0).to(tl.int64)" in prepare(text, tmp_path, "triton")[3][0].source()


@pytest.mark.parametrize(
    "name", ["conv2d_relu_hardswish", "convtranspose2d_maxpool_hardtanh_mean_tanh", "softmax", "swiglu"]
)
def test_cpp_loops_are_vectorised(name, tmp_path):
    source = prepare(small(name).replace("height = 6", "height = 60"), tmp_path, "cpp")[3][0].source()
    code = re.search(r'_build\(r"""(.*?)"""\)', source, re.DOTALL)[1]
    flags = [
        "-O3",
        "-march=native",
        "-fopenmp",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fopt-info-vec",
        "-xc++",
        "-c",
    ]
    report = subprocess.run(
        ["g++", *flags, "-", "-o", tmp_path / "k.o"], input=code, capture_output=True, text=True
    ).stderr
    assert report.count("loop vectorized") >= code.count("omp simd") > 0


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return x @ x.mT", "no operator"),
        ("return x if x.sum() > 0 else -x", "cannot trace"),
        ("return x.tanh().unsqueeze_(0)", "changes more than the values"),
        ("return x[1:].as_strided((4, 4), (1, 1)).tanh()", "as_strided on a view of an input"),
        ("return x.tanh(), object()", "makes the model's object"),
        ("return x.bfloat16().tanh()", "in fp32, the only type"),
    ],
)
def test_declines_with_the_reason(forward, reason, tmp_path):
    with pytest.raises(Declined, match=reason):
        prepare(problem_text("", forward, IMAGE), tmp_path, "cpp")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_index_arithmetic_matches_reshape_and_permute(shape, data):
    order, other = data.draw(st.permutations(range(len(shape)))), data.draw(st.permutations(shape))
    values = torch.arange(torch.Size(shape).numel())
    wanted = values.reshape(other).permute(order).flatten().tolist()
    seen = unflat(flat(unflat(Index.of("i", len(values)), shape), shape), [other[dim] for dim in order])
    code = flat([seen[order.index(dim)] for dim in range(len(shape))], other).code()
    assert [eval(code, {"i": i}) for i in range(len(values))] == wanted
