"""Training steps: right gradients are verified, and wrong ones of the usual kinds are caught."""

import pytest
from sources import Task

from evaluator import ProblemError

LAYERS = "self.linear, self.norm = nn.Linear(12, 20), nn.LayerNorm(20)"
BLOCK = Task("return self.norm(self.linear(x)).relu()", "torch.randn(9, 12)", LAYERS, backward=True)
CALL = "return Block.apply(x, self.linear.weight, self.linear.bias, self.norm.weight, self.norm.bias)"
FUNCTION = """
KEPT = {}


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, scale, shift):
        y = F.linear(x, weight, bias)
        y = y - y.mean(1, keepdim=True)
        rstd = (y.square().mean(1, keepdim=True) + 1e-5).rsqrt()
        n = y * rstd
        out = (n * scale + shift).relu()
        ctx.save_for_backward(x, weight, scale, n, rstd, out)
        return out

    @staticmethod
    def backward(ctx, upstream):
        x, weight, scale, n, rstd, out = ctx.saved_tensors
        g = upstream * (out > 0)
        dscale, dshift, g = (g * n).sum(0), g.sum(0), g * scale
        dy = rstd * (g - g.mean(1, keepdim=True) - n * (g * n).mean(1, keepdim=True))
        dweight = dy.T @ x
        return dy @ weight, dweight, dy.sum(0), dscale, dshift
"""
AS_DENSE = "torch.empty(0).set_(upstream.untyped_storage(), 0, out.shape)"

# Each has its replacements in FUNCTION, and what the reason says.
WRONG = {
    "a term of the norm is dropped": ([" - n * (g * n).mean(1, keepdim=True)", ""], "gradient of input 0 is wrong"),
    "the activation's slope is left out": (["upstream * (out > 0)", "upstream"], "gradient of input 0 is wrong"),
    "the scale is taken for 1": (["g.sum(0), g * scale", "g.sum(0), g"], "gradient of input 0 is wrong"),
    "a mean in place of a sum": (["dy.sum(0)", "dy.mean(0)"], "gradient of `linear.bias` is wrong"),
    "the last row is missed": (["dy.T @ x", "dy[:8].T @ x[:8]"], "gradient of `linear.weight` is wrong"),
    "two gradients are swapped": (["dy.sum(0), dscale, dshift", "dy.sum(0), dshift, dscale"], "`norm.weight` is wrong"),
    "a sum in half precision": (["dy.T @ x", "(dy.T @ x).half().float()"], "`linear.weight` is wrong"),
    "a gradient is missing": (["dscale, dshift\n", "dscale, None\n"], "No gradient reaches `norm.bias`"),
    "the input's gradient is missing": (["return dy @ weight", "return None"], "No gradient reaches input 0"),
    "the upstream gradient is taken for ones": (["upstream * (out > 0)", "1.0 * (out > 0)"], "input 0 is wrong"),
    "strides are ignored": (["upstream * (", f"{AS_DENSE} * ("], "strided upstream gradients"),
    "strides of 0 are mishandled": (
        ["upstream * (out > 0)", "upstream * (out > 0) * (0 not in upstream.stride())"],
        "expanded upstream gradients",
    ),
    "the upstream gradient is overwritten": (
        ["upstream * (out > 0)", "(upstream if upstream.is_contiguous() else upstream.clone()).mul_(out > 0)"],
        "overwrote an upstream gradient",
    ),
    "a saved input is overwritten": (["dweight = dy.T @ x", "dweight = dy.T @ x; x.data.zero_()"], "Input 0 was over"),
    "state is kept outside ctx": (
        [
            "        return out",
            "        KEPT['n'] = n\n        return out",
            "g = upstream *",
            "n = KEPT['n']; g = upstream *",
        ],
        "two forward calls",
    ),
    "a gradient's buffer is used again": (
        ["dy.T @ x", "KEPT.setdefault('dweight', torch.empty(20, 12)).copy_(dy.T @ x)[:]"],
        "two forward calls",
    ),
    "a frozen input takes another gradient with it": (
        ["dy.T @ x", "dy.T @ x * ctx.needs_input_grad[0]"],
        "no gradient is needed for input 0",
    ),
}


def test_a_right_backward_pass_is_verified_with_its_memory(evaluator):
    verdict = BLOCK.judge(evaluator, CALL, top=FUNCTION)
    assert verdict.verified, verdict.reason
    assert verdict.timing.saved_bytes == 4 * (9 * 20 + 9)  # n and rstd
    assert verdict.baselines["eager"].saved_bytes == 4 * (9 * 20 + 2 * 9)
    assert verdict.own_kernel_share == 0
    assert sum("upstream" in trial.name for trial in verdict.trials) == 2
    assert "noisy_gradients" not in verdict.labels


@pytest.mark.parametrize("name", WRONG)
def test_wrong_gradients(evaluator, name):
    (replacements, reason), source = WRONG[name], FUNCTION
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    verdict = BLOCK.judge(evaluator, CALL, top=source)
    assert verdict.status in ("incorrect", "rejected")
    assert reason in verdict.reason


def test_a_forward_kernel_is_incorrect(evaluator):
    verdict = BLOCK.judge(evaluator, f"with torch.no_grad():\n    {BLOCK.forward}")
    assert verdict.status == "incorrect"
    assert "No gradient reaches input 0, `linear.weight`, `linear.bias`" in verdict.reason


def test_running_statistics_and_a_gradient_that_cancels(evaluator):
    layers = "self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)"
    task = Task("return self.norm(self.conv(x)).relu()", "torch.randn(2, 3, 7, 7)", layers, backward=True)
    forward = """
        conv, norm = self.conv, self.norm
        y = F.conv2d(x, conv.weight)
        variance, mean = torch.var_mean(y, (0, 2, 3), correction=0, keepdim=True)
        norm.running_mean.lerp_((mean.flatten() + conv.bias).detach(), 0.1)
        norm.running_var.lerp_(y.detach().var((0, 2, 3)), 0.1)
        norm.num_batches_tracked += 1
        shift = norm.bias + (conv.bias - conv.bias.detach()) * 0
        return ((y - mean) * (variance + 1e-5).rsqrt() * norm.weight[:, None, None] + shift[:, None, None]).relu()
    """
    assert (verdict := task.judge(evaluator, forward)).verified, verdict.reason
    for old, new, reason in [
        (".var((0, 2, 3))", ".var((0, 2, 3), correction=0)", "buffer `norm.running_var` is wrong"),
        ("+= 1", "+= 0", "buffer `norm.num_batches_tracked` is wrong"),
        (") * 0", ") * 0.01", "gradient of `conv.bias` is wrong"),
    ]:
        assert reason in task.judge(evaluator, forward.replace(old, new)).reason


def test_a_loss_under_autocast_over_a_range_of_sizes(evaluator):
    forward = 'with torch.autocast("cpu", torch.bfloat16):\n    return F.cross_entropy(self.head(x.relu_()), labels)'
    inputs, top = "torch.randn(rows, 8), torch.randint(5, (rows,))", 'rows = 6\nAXES = {"rows": (2, 9)}'
    task = Task(forward, inputs, "self.head = nn.Linear(8, 5)", "x, labels", top, backward=True, precision="native")
    in_fp32 = "return F.cross_entropy(self.linear(x.relu_()), labels)"
    verdict = task.judge(evaluator, in_fp32, "self.linear = nn.Linear(8, 5)")
    assert verdict.verified and len(verdict.sizes) > 2, verdict.reason
    detached_when_small = in_fp32.replace("x.relu_()", "x.relu_() if len(x) > 2 else x.relu_().detach() + 0 * x")
    assert "At rows=2: " in task.judge(evaluator, detached_when_small, "self.linear = nn.Linear(8, 5)").reason


def test_a_problem_without_gradients_is_refused(evaluator):
    with pytest.raises(ProblemError, match="has no backward pass"):
        Task("return x.argmax(1)", "torch.randn(4, 5)", backward=True).judge(evaluator)
