"""A block is found however it is spelled, a near miss never is, and what surrounds a match keeps its meaning."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from stand_ins import Spliced, calls_of, kernel_for
from torch import nn
from torch._subclasses import FakeTensorMode

from agent.graph.capture import Recorder

LAST = {"memory_format": torch.channels_last}


@pytest.fixture(scope="module")
def gated():
    """Depthwise convolution, layer norm, a linear layer, squeeze-excite and a residual."""
    layers = """
        self.depthwise, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8, eps=1e-6)
        self.mix, self.gamma = nn.Linear(8, 8), nn.Parameter(torch.ones(8))
    """
    forward = """
        y = F.silu(self.mix(self.norm(self.depthwise(x).permute(0, 2, 3, 1))))
        y = (self.gamma * y).permute(0, 3, 1, 2)
        return (x + y * y.mean((2, 3), keepdim=True).sigmoid()).relu()
    """
    inputs = "torch.randn(batch, 8, height, width).contiguous(memory_format=torch.channels_last)"
    return kernel_for(layers, forward, inputs, axes={"batch": (1, 8), "height": (4, 12), "width": (4, 12)})


class Spelling(nn.Module):
    """The same block in other words. Each step can be replaced."""

    def __init__(self, **steps):
        super().__init__()
        torch.manual_seed(0)
        self.filter, self.bias = nn.Parameter(torch.randn(8, 1, 3, 3)), nn.Parameter(torch.randn(8))
        self.scale, self.shift, self.b = (nn.Parameter(torch.randn(8)) for _ in range(3))
        self.w, self.layer_scale = nn.Parameter(torch.randn(8, 8, 1, 1)), nn.Parameter(torch.randn(8, 1, 1))
        self.drop, self.steps = nn.Dropout(0.3), steps
        self.eval()

    def forward(self, x):
        step = (STEPS | self.steps).__getitem__
        y = step("activate")(self, step("mix")(self, step("norm")(self, step("convolve")(self, x))))
        y = self.drop(y) * self.layer_scale
        return step("finish")(self, step("pool")(self, y).sigmoid().expand_as(y) * y, x)


def by_hand(m, x, eps=1e-6):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + eps)
    return m.scale[:, None, None] * x + m.shift[:, None, None]


def flattened(m, x):
    rows = x.permute(0, 2, 3, 1).reshape(-1, 8)
    return torch.addmm(m.b, rows, m.w.view(8, 8).t()).view(x.shape[0], *x.shape[2:], 8).movedim(-1, 1)


def in_place(m, y, x):
    y += x
    y.relu_()
    return y


STEPS = {
    "convolve": lambda m, x: F.conv2d(x, m.filter, m.bias, padding="same", groups=8),
    "norm": by_hand,
    "mix": lambda m, x: F.conv2d(x, m.w, m.b),
    "activate": lambda m, x: torch.sigmoid(x) * x,
    "pool": lambda m, x: F.adaptive_avg_pool2d(x, 1),
    "finish": in_place,
}


def image(batch=2, height=5, width=7):
    return torch.randn(batch, 8, height, width).contiguous(**LAST)


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"mix": flattened, "activate": lambda m, x: F.silu(x, inplace=True), "finish": lambda m, y, x: (x + y).clamp(min=0)},
        {"mix": lambda m, x: torch.einsum("oc,bchw->bohw", m.w[:, :, 0, 0], x) + m.b.view(-1, 1, 1), "pool": lambda m, x: x.flatten(2).mean(-1)[..., None, None]},
        {"norm": lambda m, x: F.layer_norm(x.flatten(2).transpose(1, 2), [8], m.scale, m.shift, 1e-6).transpose(1, 2).reshape(x.shape)},
    ],
)  # fmt: skip
def test_another_spelling_matches(gated, steps):
    spliced = Spliced(Spelling(**steps), gated)
    assert spliced.check(image()) == 1
    assert "conv" not in spliced.graphs[0].code and "sigmoid" not in spliced.graphs[0].code


@pytest.mark.parametrize(
    "steps",
    [
        {"norm": lambda m, x: by_hand(m, x, eps=1e-5)},
        {"convolve": lambda m, x: F.conv2d(x, m.filter, m.bias, padding=2, dilation=2, groups=8)},
        {"convolve": lambda m, x: F.conv2d(x.mT, m.filter, m.bias, padding=1, groups=8).mT},
        {"activate": lambda m, x: F.gelu(x)},
        {"pool": lambda m, x: x.mean(3, keepdim=True)},
        {"finish": lambda m, y, x: (x + y).clamp(min=0.5)},
        {"finish": lambda m, y, x: (x - y).relu()},
        {"finish": lambda m, y, x: (x.mT + y).relu()},
    ],
)
def test_a_near_miss_does_not(gated, steps):
    spliced = Spliced(Spelling(**steps), gated)
    assert spliced.check(image(2, 6, 6)) == 0
    assert not any(decision.replaced or decision.unexpected for decision in spliced.decisions)


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_the_range_and_no_more(gated, dynamic):
    spliced = Spliced(Spelling(), gated, dynamic=dynamic)
    sizes = [(3, 5, 7), (9, 5, 7), (7, 12, 4), (2, 6, 13), (1, 4, 4), (5, 9, 11)]
    assert [spliced.check(image(*size)) for size in sizes] == [1, 0, 1, 0, 1, 1]
    assert calls_of(gated)[-1] == [(5, 8, 9, 11)]
    assert "batch 1..8" in next(decision.reason for decision in spliced.decisions if decision.unexpected)


def test_another_layout_or_type_is_left_with_its_reason(gated):
    for model, x, reason in [(Spelling(), image().contiguous(), "layouts"), (Spelling().double(), image().double(), "types")]:  # fmt: skip
        spliced = Spliced(model, gated)
        assert spliced.check(x) == 0
        assert reason in spliced.decisions[0].reason


def test_repeated_blocks_chain_and_are_named(gated):
    spliced = Spliced(nn.Sequential(Spelling(), Spelling(), nn.Tanh(), Spelling()), gated)
    assert spliced.check(image(), tolerance=1e-2) == 3
    assert [decision.place for decision in spliced.decisions] == ["0", "1", "3"]


@pytest.fixture(scope="module")
def rows():
    return kernel_for("self.l = nn.Linear(6, 4)", "return self.l(x.relu()).tanh()", "torch.randn(n, 6)", axes={"n": (1, 64)})  # fmt: skip


W, B = torch.randn(4, 6), torch.randn(4)


def seen_inside(x):
    y = F.linear(x.relu(), W, B)
    return y.tanh(), y


def seen_before_the_product(x):
    y = x.relu()
    return F.linear(y, W, B).tanh(), y


def input_overwritten_first(x):
    return F.linear(x.relu_(), W, B).tanh()


def input_overwritten_midway(x):
    y = x.relu()
    x.mul_(3)
    return F.linear(y, W, B).tanh()


def changed_through_a_view(x):
    y = F.linear(x.relu(), W, B)
    y[0].zero_()
    return y.tanh()


def assigned_to(x):
    y = x.relu()
    y[:, 0] = 1
    return F.linear(y, W, B).tanh()


def result_seen_through_a_view(x):
    y = F.linear(x.relu(), W, B)
    row = y[0]
    return y.tanh_(), row


def result_changed_later(x):
    y = F.linear(x.relu(), W, B).tanh()
    y[1] += 1
    return y


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (seen_inside, 0), (seen_before_the_product, 1), (input_overwritten_first, 1), (input_overwritten_midway, 1),
        (changed_through_a_view, 0), (assigned_to, 0), (result_seen_through_a_view, 0), (result_changed_later, 1),
        (lambda x: (x.relu() @ W.T.contiguous() + B).tanh().view(-1), 1),
        (lambda x: F.dropout(F.linear(x.relu(), W, B), 1.0).tanh(), 0),
        (lambda x: F.linear(F.pad(x.relu(), (0, 0, 0, 0)), W, B).tanh(), 1),
        (lambda x: F.linear(F.pad(x.relu(), (1, -1)), W, B).tanh(), 0),
    ],
)  # fmt: skip
def test_what_surrounds_a_match_keeps_its_meaning(rows, function, kernels):
    assert Spliced(function, rows).check(torch.randn(3, 5, 6)) == kernels


def test_a_square_weight_that_is_stored_transposed():
    kernel = kernel_for("self.l = nn.Linear(6, 6)", "return self.l(x).tanh()", "torch.randn(4, 6)")
    w, b = torch.randn(6, 6), torch.randn(6)
    assert Spliced(lambda x: torch.addmm(b, x, w).tanh(), kernel).check(torch.randn(4, 6)) == 1


def test_attention_by_hand_and_two_outputs():
    forward = """
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), k.exp()
    """
    axes = {"batch": (1, 4), "length": (1, 16)}
    kernel = kernel_for("self.qkv = nn.Linear(8, 24)", forward, "torch.randn(batch, length, 8)", axes=axes)
    layer = nn.Linear(8, 24)

    def attend(x):
        q, k, v = (each.transpose(1, 2) for each in layer(x).unflatten(-1, (3, 2, 4)).unbind(2))
        weights = (torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(4)).softmax(-1)
        return torch.einsum("bhij,bhjd->bihd", weights, v).reshape(x.shape), k.exp()

    spliced = Spliced(attend, kernel)
    assert [spliced.check(torch.randn(*size, 8)) for size in [(2, 5), (3, 7), (1, 1)]] == [1, 1, 1]


def test_a_block_that_assigns_to_slices_matches_only_the_same_assignments():
    body = "y = torch.empty_like(x)\ny[:, :2] = x[:, 2:].sin()\ny[:, 2:] = x[:, :2]\ny[y < 0] = 0\nreturn y"
    kernel = kernel_for("", body, "torch.randn(3, 4)")

    def swap(x, first, second):
        y = torch.empty_like(x)
        y[:, first] = x[:, 2:].sin()
        y[:, second] = x[:, :2]
        y[y < 0] = 0
        return y.view(-1)

    same = Spliced(lambda x: swap(x, slice(2), slice(2, 4)), kernel)
    assert same.check(torch.randn(3, 4)) == 1 and "sin" not in same.graphs[0].code
    assert Spliced(lambda x: swap(x, slice(2, 4), slice(2)), kernel).check(torch.randn(3, 4)) == 0


def test_indices_that_are_expanded_over_the_batch():
    layers = "self.a, self.b, self.c = nn.Embedding(9, 4), nn.Embedding(2, 4), nn.Embedding(7, 4)"
    inputs = "torch.randint(9, (n, m)), torch.randint(2, (n, m)), torch.randint(7, (1, m))"
    kernel = kernel_for(
        layers, "return self.a(x) + self.b(y) + self.c(z)", inputs, "x, y, z", {"n": (1, 8), "m": (1, 7)}
    )
    a, b, c, kinds = torch.randn(9, 4), torch.randn(2, 4), torch.randn(7, 4), torch.zeros(1, 7, dtype=torch.long)

    def embed(x):
        return F.embedding(x, a) + F.embedding(kinds[:, :5].expand(3, 5), b) + F.embedding(torch.arange(5)[None], c)

    assert Spliced(embed, kernel).check(torch.randint(9, (3, 5))) == 1


@pytest.mark.parametrize(
    "pool",
    [lambda y: y.max(1)[0], lambda y: F.adaptive_max_pool1d(y.mT, 1).squeeze(-1), lambda y: tuple(y.max(dim=1))],
)
def test_a_maximum_that_comes_with_indices(pool):
    kernel = kernel_for("", "return x.sin().amax(1)", "torch.randn(2, 5, 3)")
    assert Spliced(lambda x: pool(x.sin()), kernel).check(torch.randn(2, 5, 3)) == 1


def test_widening_casts_do_not_count_but_rounding_does():
    layers, inputs = "self.norm = nn.RMSNorm(8, eps=1e-6)", "torch.randn(4, 8)"
    gain = torch.randn(8)

    def norm(x, through):
        y = x.float()
        return gain.to(x.dtype) * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(through).to(x.dtype)

    half, full = (kernel_for(layers, "return self.norm(x)", inputs, dtype=dtype) for dtype in (torch.bfloat16, None))
    assert Spliced(lambda x: norm(x, torch.bfloat16), half).check(torch.randn(4, 8).bfloat16(), tolerance=0.05) == 1
    assert Spliced(lambda x: norm(x, torch.bfloat16), full).check(torch.randn(4, 8)) == 0


def test_a_slice_that_agrees_only_at_one_size():
    kernel = kernel_for("", "return x[: len(x) // 2].sin()", "torch.randn(n, 3)", axes={"n": (4, 32)})
    spliced = Spliced(lambda x: x[:4].sin(), kernel, dynamic=True)
    assert [spliced.check(torch.randn(n, 3)) for n in (8, 12)] == [1, 0]


def test_a_dimension_that_the_user_marked_dynamic_is_not_fixed():
    kernel = kernel_for("", "return x.sin().exp()", "torch.randn(4, 3)")
    x = torch.randn(4, 3)
    torch._dynamo.mark_dynamic(x, 0)
    spliced = Spliced(lambda x: x.sin().exp(), kernel)
    torch.testing.assert_close(spliced._compiled(x), x.sin().exp())
    assert [decision.replaced for decision in spliced.decisions] == [False]


def test_channels_last_is_kept_past_an_instance_norm():
    forward = "return F.leaky_relu(F.instance_norm(x.sin())).contiguous(memory_format=torch.channels_last)"
    inputs = "torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)"
    kernel = kernel_for("", forward.replace("F.", "nn.functional."), inputs)

    def three_stages(x):
        first = F.instance_norm(x).relu()
        second = F.leaky_relu(F.instance_norm(first.sin().contiguous(**LAST)), inplace=True)
        return second, F.leaky_relu(F.instance_norm(second.sin()))

    spliced, x = Spliced(three_stages, kernel), torch.randn(2, 3, 4, 5)
    assert spliced.check(x.contiguous(**LAST)) == 2

    # The second kernel reads the very memory that the first one wrote.
    interpreter = torch.fx.Interpreter(spliced.graphs[0], garbage_collect_values=False)
    interpreter.run(x.contiguous(**LAST))
    first, second = (node for node in interpreter.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    assert interpreter.env[second.args[1][0]].data_ptr() == interpreter.env[first][0].data_ptr()
    assert Spliced(three_stages, kernel).check(x) == 1


def test_a_transposed_residual_counts_as_contiguous_like_its_other_addend():
    kernel = kernel_for("", "return x + x.softmax(1)", "torch.randn(10, 3)")

    def two_layers(x, positions):
        x = x.transpose(1, 2) + positions
        x = x + x.softmax(2)
        return x + x.softmax(2)

    x = torch.randn(2, 3, 5)
    assert Spliced(two_layers, kernel).check(x, torch.randn(5, 3)) == 2
    assert Spliced(two_layers, kernel).check(x, torch.randn(3)) == 1  # a bias has no layout to offer


def test_a_new_tensor_like_an_inner_result_is_no_use_of_it():
    kernel = kernel_for("", "return (x @ x).relu()", "torch.randn(3, 3)")

    def with_zeros(x):
        product = x @ x
        return product.relu(), product.new_zeros(3)

    assert Spliced(with_zeros, kernel).check(torch.randn(3, 3)) == 1


def test_shapes_that_do_not_fit_are_tried_in_silence(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    with pytest.raises(RuntimeError), Recorder(FakeTensorMode(), lambda node: None).recording():
        torch.empty(4, 3) @ torch.empty(5, 2)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
