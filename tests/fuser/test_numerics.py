"""Awkward values, half types, explicit casts and autocast."""

import pytest
import torch
from fuser_harness import TRITON_DEVICE, check, fused_module, original
from sources import problem_text

ON_GPU = TRITON_DEVICE == "cuda"
FILL = torch.finfo(torch.float32).min


def awkward_rows(device):
    x = torch.randn(9, 40, generator=torch.Generator().manual_seed(0))
    x[0] = -x[0].abs() - 200
    x[1] += 4096
    x[2] = x[2].round()
    x[3], x[4] = -torch.inf, FILL / 3
    x[5, :30], x[6, :30] = -torch.inf, FILL / 3
    x[7, 11], x[8, 11] = torch.nan, torch.inf
    return x.to(device)


@pytest.mark.parametrize("language", ["triton", "cpp"])
@torch.no_grad()
def test_awkward_rows(language, tmp_path):
    forward = """
        small = x.clamp(-1e5, 1e5)
        scaled = x * 0.3
        extremes = x.amax(1), (-x).amin(1), F.max_pool1d(x, 3, 2, 1), x.T.contiguous().amax(0)
        softmaxes = scaled.softmax(1), scaled.log_softmax(1), scaled.logsumexp(1)
        return extremes, softmaxes, small[:3].var(1), F.layer_norm(small[:3], [40]), F.silu(x), F.softplus(x), x.tanh()
    """
    fused, (x,) = fused_module(problem_text("", forward, "torch.randn(9, 40)"), tmp_path, language)
    x = awkward_rows(x.device)
    torch.testing.assert_close(fused(x), original(fused, x), atol=2e-3, rtol=1e-3, equal_nan=True)


def test_an_epilogues_variance_holds_far_from_zero(tmp_path):
    layers = "self.conv = nn.Conv1d(4, 8, 3)\nself.conv.bias.data -= 4096"
    text = problem_text(layers, "return self.conv(x).var(2)", "torch.randn(2, 4, 300)")
    fused, (x,) = fused_module(text, tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(fused(x), original(fused, x), atol=0, rtol=5e-3)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("layers", "forward", "shape"),
    [
        ("self.norm = nn.LayerNorm(24)", "x + F.gelu(self.norm(x)).softmax(1)", "5, 24"),
        (
            "self.norm = nn.BatchNorm1d(24)\nself.linear = nn.Linear(24, 24)",
            "self.norm(self.linear(x)).relu()",
            "16, 24",
        ),
        ("", "(x.float() * x.float().square().mean(1, keepdim=True).rsqrt()).to(x.dtype) * 2", "5, 24"),
        ("self.conv = nn.Conv2d(4, 8, 3)", "F.max_pool2d(F.silu(self.conv(x)), 2)", "2, 4, 8, 10"),
    ],
    ids=["norm", "batch statistics", "casts", "convolution"],
)
def test_half_types(layers, forward, shape, precision, tmp_path):
    if precision == "bf16" and "conv" in layers and not ON_GPU:
        pytest.skip("Triton's interpreter has no tl.dot for bf16")
    assert check(
        problem_text(layers, f"return {forward}", f"torch.randn({shape})"), tmp_path, "triton", precision=precision
    )


@pytest.mark.parametrize(("language", "half"), [("cpp", "bfloat16"), ("triton", "half"), pytest.param("triton", "bfloat16", marks=pytest.mark.gpu)])  # fmt: skip
@torch.no_grad()
def test_explicit_casts_round(language, half, tmp_path):
    fused, (x,) = fused_module(
        problem_text("", f"return (x * 3).{half}().float() + 1", "torch.randn(4, 8)"), tmp_path, language
    )
    assert torch.equal(fused(x), original(fused, x))


@torch.no_grad()
def test_ties_with_a_maximum_survive_half_types(tmp_path):
    text = problem_text("", "y = x * 1.7\nreturn y == y.amax(0), y == y.amax(1, keepdim=True)", "torch.randn(4, 8)")
    fused, (x,) = fused_module(text, tmp_path, precision="fp16")
    torch.testing.assert_close(fused(x), original(fused, x))


@pytest.mark.parametrize("language", ["triton", "cpp"])
@torch.no_grad()
def test_autocast_and_mixed_types(language, tmp_path):
    layers = "self.linear = nn.Linear(8, 8)\nself.norm = nn.LayerNorm(8)"
    forward = """
        with torch.autocast(x.device.type, torch.float16):
            y = F.gelu(self.linear(self.norm(x.float())))
        return y, (y.float() + self.norm.bias).softmax(1), x * self.norm.weight
    """
    fused, (x,) = fused_module(
        problem_text(layers, forward, "torch.randn(4, 8).half()"), tmp_path, language, precision="native"
    )
    torch.testing.assert_close(fused(x), original(fused, x), atol=4e-3, rtol=4e-3)
