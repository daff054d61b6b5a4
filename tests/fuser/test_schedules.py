"""What the planner decides: how many kernels and library calls result, and how they grow with a model's depth."""

import pytest
from fuser_harness import check, prepare
from sources import problem_text

from agent.fuser.ir.schedule import Kernel

IMAGE, ROWS = "torch.randn(2, 8, 12, 16)", "torch.randn(4, 16)"
CONV = "self.conv = nn.Conv2d(8, 16, 3, padding=1)"
NORM = CONV + "\nself.norm = nn.GroupNorm(4, 16)"
LINEAR = "self.linear = nn.Linear(16, 16)"


def launches(program):
    """The kinds of a program's kernels, and among them its library's GEMMs and convolutions."""
    kinds = (step.kind if isinstance(step, Kernel) else f"library-{step.node.op}" for step in program.schedule.forward)
    return " ".join(kind for kind in kinds if kind in ("fused", "pack", "conv", "library-conv", "library-linear"))


@pytest.mark.parametrize(
    ("layers", "forward", "inputs", "expected"),
    [
        ("", "(x * 2 + 1).relu().tanh()", ROWS, {"fused tail": "fused"}),
        ("", "F.layer_norm(x, [16]).softmax(1).cumsum(1)", ROWS, {"fused tail": "fused"}),
        ("", "x - x.mean(0)[None] - x.amax(1, keepdim=True)", ROWS, {"fused tail": "fused fused"}),
        (LINEAR, "x + F.gelu(self.linear(x))", ROWS, {"fused tail": "library-linear fused"}),
        (LINEAR, "self.linear(x).sum(1).tanh()", ROWS, {"fused tail": "fused"}),
        (CONV, "F.hardswish(self.conv(x.tanh()).relu())", IMAGE, {"whole chain": "pack conv", "fused tail": "fused library-conv fused"}),
        (CONV, "F.max_pool2d(F.gelu(self.conv(x)), 2).softmax(1)", IMAGE, {"whole chain": "pack conv", "fused tail": "library-conv fused"}),
        (CONV, "self.conv(x).tanh().mean((2, 3))", IMAGE, {"whole chain": "pack conv fused", "fused tail": "library-conv fused"}),
        (NORM, "F.silu(self.norm(self.conv(x)))", IMAGE, {"whole chain, recomputed": "pack conv fused fused conv", "whole chain": "pack conv fused fused fused", "fused tail": "library-conv fused fused fused fused"}),
    ],
)  # fmt: skip
def test_kernels_that_result(layers, forward, inputs, expected, tmp_path):
    programs = prepare(problem_text(layers, f"return {forward}", inputs), tmp_path, "triton", precision="tf32")[3]
    assert {program.approach: launches(program) for program in programs} == expected


def test_only_half_convolutions_become_implicit_gemms_without_tf32(tmp_path):
    def approaches(forward):
        programs = prepare(problem_text(CONV, forward, IMAGE), tmp_path, "triton", precision="fp32")[3]
        return [program.approach for program in programs]

    assert approaches("return self.conv(x).relu()") == ["fused tail"]
    assert approaches("return F.conv2d(x.half(), self.conv.weight.half()).relu()") == ["whole chain", "fused tail"]


DEEP = {
    "residual": ("nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU())", "x + 0.1 * block(x)"),
    "norms": ("nn.BatchNorm1d(16)", "block(x).tanh()"),
    "perceptron": ("nn.Linear(16, 16)", "block(x).tanh()"),
    "rotations": ("nn.Tanh()", "x / 2 + torch.cat([block(x[:, 1:]), x[:, :1]], 1)"),
}


def deep(name, depth):
    block, step = DEEP[name]
    layers = f"self.blocks = nn.ModuleList({block} for _ in range({depth}))"
    return problem_text(layers, f"for block in self.blocks:\n    x = {step}\nreturn x", ROWS)


@pytest.mark.parametrize("name", DEEP)
def test_source_grows_linearly_with_depth(name, tmp_path):
    shallow, deeper = (prepare(deep(name, depth), tmp_path, "cpp", training=False)[3][0] for depth in (20, 60))
    assert len(deeper.source()) < 3.3 * len(shallow.source())
    assert deeper.source().count('extern "C" void') < 12  # equal layers share their kernels


@pytest.mark.parametrize(("name", "depth"), [("residual", 11), ("norms", 24), ("rotations", 6)])
def test_deep_models_are_right_where_values_are_stored_on_the_way(name, depth, tmp_path):
    (program,) = check(deep(name, depth), tmp_path, "triton", training=False)
    assert len(program.schedule.kernels) > 1
