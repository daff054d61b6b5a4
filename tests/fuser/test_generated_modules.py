"""A stored kernel.py, used on its own, behaves as its Model does."""

import copy

import pytest
import torch
from fuser_harness import TRITON_DEVICE, fused_module, original
from sources import problem_text
from torch.utils._pytree import tree_leaves

ROWS = "torch.randn(4, 8)"
SCALE = "self.scale = nn.Parameter(torch.randn(8))"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def conv_block(tmp_path):
    layers = "self.conv = nn.Conv1d(4, 8, 3)\nself.norm = nn.BatchNorm1d(8)"
    forward = "return self.norm(self.conv(x)).relu() * self.norm.weight[:, None]"
    fused, (x,) = fused_module(problem_text(layers, forward, "torch.randn(2, 4, 20)"), tmp_path, training=False)
    return fused, x


def count_derivations(fused):
    calls, derive = [], fused._derive
    fused._derive = lambda device: calls.append(device) or derive(device)
    return calls


def fused_optimiser_step(fused, x):
    for parameter in fused.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(fused.parameters(), lr=0.5, fused=True).step()


CHANGES = {
    "in place": lambda fused, x: fused.conv.weight.mul_(-2),
    "through .data": lambda fused, x: fused.conv.weight.data.mul_(-2),
    "new .data": lambda fused, x: setattr(fused.conv.weight, "data", -fused.conv.weight.data),
    "running statistics": lambda fused, x: (fused.norm.train()(fused.conv(x) + 9), fused.eval()),
    "fused optimiser": fused_optimiser_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_derived_weights_follow_every_change(change, conv_block):
    fused, x = conv_block
    sharing = copy.copy(fused)  # the first to notice a change must not hide it from the other
    before = fused(x)
    sharing(x)
    CHANGES[change](fused, x)
    assert not torch.allclose(original(fused, x), before, atol=0.1)
    for module in (fused, sharing):
        torch.testing.assert_close(module(x), original(fused, x), atol=0.03, rtol=0.01)


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="NumPy shares only the host's memory")
def test_derived_weights_follow_writes_through_numpy(conv_block):
    fused, x = conv_block
    shared = fused.conv.weight.detach().numpy()
    fused(x)
    shared *= -2
    torch.testing.assert_close(fused(x), original(fused, x), atol=0.03, rtol=0.01)


def test_unchanged_weights_are_derived_once_and_stay_where_they_are(conv_block):
    fused, x = conv_block
    addresses, calls = [weight.data_ptr() for weight in fused.parameters()], count_derivations(fused)
    for _ in range(3):
        fused(x)
    assert len(calls) == 1
    assert [weight.data_ptr() for weight in fused.parameters()] == addresses


def test_frozen_weights_are_derived_again_only_for_a_new_version(conv_block):
    fused, x = conv_block
    fused.frozen_weights, calls = True, count_derivations(fused)
    for change in ("through .data", "through .data", "in place"):
        CHANGES[change](fused, x)
        fused(x)
    assert len(calls) == 2


def test_other_calls_run_the_original_forward(tmp_path):
    text = problem_text(SCALE + "\nself.drop = nn.Dropout(1.0)", "return self.drop(F.linear(x, self.scale.diag())).relu() + self.scale", ROWS)  # fmt: skip
    fused, (x,) = fused_module(text, tmp_path, training=False)
    fused._fused = lambda *_: pytest.fail("the kernels ran")
    assert fused(x[:3]).shape == (3, 8)
    assert fused(x=x).shape == (4, 8)
    with torch.enable_grad():
        assert fused(x).requires_grad
    with torch.autocast(TRITON_DEVICE, torch.bfloat16):
        assert torch.equal(fused(x), original(fused, x))
    fused.drop.train()
    assert torch.equal(fused(x), fused.scale.expand(4, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_converted_weights_run_the_original_forward(dtype, tmp_path):
    fused, (x,) = fused_module(problem_text(SCALE, "return (x * self.scale).relu()", ROWS), tmp_path, "cpp")
    assert torch.equal(fused.to(dtype)(x), original(fused, x))


def test_other_constructor_arguments_run_the_original_forward(tmp_path):
    text = problem_text("self.shift = shift", "return x.tanh() + self.shift", ROWS)
    fused, (x,) = fused_module(text.replace("__init__(self)", "__init__(self, shift=1.0)"), tmp_path)
    assert type(fused)(shift=1.0)._as_traced
    torch.testing.assert_close(type(fused)(shift=5.0)(x), x.tanh() + 5)


def memory_of(tensors):
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return [storages.index(storage) for storage in storages]


@pytest.mark.parametrize(
    "outputs",
    [
        "y, y.clone(), x.tanh(), y[1:].clone()",
        "y, y, y.view(-1), y[0]",
        "y, x, x[1:], x.clone(), x.clone().diagonal(), x.clone().expand(2, 4, 8)",
        "y, self.scale, self.scale[1:], self.scale.clone(), self.scale * 2",
        "y.T.contiguous(), y.T, x.T.contiguous()",
    ],
)
def test_outputs_share_memory_as_the_originals_do(outputs, tmp_path):
    fused, (x,) = fused_module(problem_text(SCALE, f"y = x.tanh()\nreturn {outputs}", ROWS), tmp_path)
    got, wanted = fused(x), original(fused, x)
    torch.testing.assert_close(got, wanted)
    assert memory_of([x, fused.scale, *got, *fused(x)]) == memory_of([x, fused.scale, *wanted, *original(fused, x)])
    assert all(ours.is_contiguous() for ours, theirs in zip(got, wanted, strict=True) if theirs.is_contiguous())


def test_inputs_are_overwritten_as_by_the_original(tmp_path):
    forward = "old = x.clone()\nx.copy_(y)\ny[1:] += old[1:].tanh()\nreturn (x + y).relu(), y"
    fused, inputs = fused_module(problem_text("", forward, f"{ROWS}, {ROWS}", "x, y"), tmp_path)
    for ours in (inputs, [inputs[0].clone()] * 2):
        theirs = copy.deepcopy(ours)
        torch.testing.assert_close((fused(*ours), ours), (original(fused, *theirs), theirs))


def test_strided_inputs_run_the_kernels(tmp_path):
    fused, _ = fused_module(problem_text("", "return x.tanh() * 2", "torch.randn(4, 24)[:, 8:16]"), tmp_path)
    whole = torch.randn(8, 24, device=TRITON_DEVICE)
    for x in (whole[:4, 8:16], whole[:, :4].T, whole[0, :8].expand(4, 8)):
        assert fused._fits([x])
        torch.testing.assert_close(fused(x), x.tanh() * 2)


def test_nested_inputs_and_named_outputs(tmp_path):
    top = "import collections\nPair = collections.namedtuple('Pair', 'low high')"
    forward = "y = x['a'].tanh() * x['more'][0] + x['more'][1].clamp(max=limit)\nreturn {'pair': Pair(y, -y), 'top': y.max(1)}"
    inputs = f"{{'a': {ROWS}, 'more': [2.0, {ROWS}]}}, float('inf')"
    fused, (x, limit) = fused_module(problem_text("", forward, inputs, "x, limit", top), tmp_path)
    for given in (x, dict(reversed(x.items())), x | {"more": [3.0, x["a"]]}):
        got, wanted = fused(given, limit), original(fused, given, limit)
        torch.testing.assert_close(tree_leaves(got), tree_leaves(wanted))
        assert [type(value) for value in got.values()] == [type(value) for value in wanted.values()]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("def get_inputs", "@torch.no_grad()\ndef get_inputs"),
        lambda text: text + "EXAMPLE = get_inputs()\n",
        lambda text: text.replace("x.tanh()", "_tanh(x)") + "def _tanh(x):\n    return x.tanh()\n",
    ],
    ids=["decorated", "called in the file", "a helper's name"],
)
def test_ways_of_writing_a_problem(edit, tmp_path):
    fused, (x,) = fused_module(edit(problem_text("", "return x.tanh() * 2", ROWS)), tmp_path)
    torch.testing.assert_close((fused(x), fused(x[1:])), (x.tanh() * 2, x[1:].tanh() * 2))


def test_a_label_that_is_no_class_is_not_passed_over(tmp_path):
    text = problem_text(
        "", "return F.cross_entropy(x * 2, labels)", f"{ROWS}, torch.tensor([0, 7, -100, 3])", "x, labels"
    )
    fused, (x, labels) = fused_module(text, tmp_path)
    torch.testing.assert_close(fused(x, labels), original(fused, x, labels))
    if x.is_cuda:
        assert fused(x, labels.abs()).isnan()
    else:
        with pytest.raises(IndexError, match="Target 100 is out of bounds"):
            fused(x, labels.abs())
