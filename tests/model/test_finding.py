"""How a model is divided into regions, and how they are printed. No kernel is built here."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from small_networks import Block, Custom, Net, tiny_llama
from torch import nn

from agent.model import finding
from agent.model.finding import Finder
from agent.model.state import tensors_in
from agent.model.subject import Subject
from agent.store.catalogue import declared_defaults
from evaluator.runner.loading import load_problem
from evaluator.source.axes import axes_of

NOWHERE = Path("/nonexistent")
X = torch.randn(4, 8)


@pytest.fixture(autouse=True)
def every_region_counts(monkeypatch):
    monkeypatch.setattr(finding, "LEAST_SHARE", 0)  # the shares of layers this small are noise


def find(model, inputs, extra=(), against_compile=True):
    """The regions, each of which has computed the model's own values, and the work that is left."""
    subject = Subject(model, inputs, extra_examples=extra)
    with subject.at_work():
        found = Finder(subject, NOWHERE, against_compile).find()
    assert not [region.reason for region in found if "printed" in region.reason]
    return [region for region in found if region.problem], [region for region in found if not region.problem]


@torch.no_grad()
def run(region, **sizes):
    """The inputs that the region's problem draws, and its outputs."""
    module = load_problem(region.problem.with_overrides(sizes))
    inputs = module.get_inputs()
    outputs = tensors_in(module.Model(*module.get_init_inputs()).eval()(*inputs))
    assert all(output.isfinite().all() for output in outputs)
    return inputs, outputs


def test_repeated_blocks_are_one_region_and_read_as_a_person_would_write_them():
    model, x = Net().eval().to(memory_format=torch.channels_last), torch.randn(2, 3, 16, 16)
    regions, left = find(model, x)
    assert not left
    assert sorted(region.labels for region in regions) == [["blocks.0 (Block)", "blocks.1 (Block)", "blocks.2 (Block)"], ["head"], ["stem > norm > pool"]]  # fmt: skip
    block = next(region for region in regions if len(region.labels) == 3)
    assert "nn.Conv2d(channels, channels, 3, padding=1).to(memory_format=torch.channels_last)" in block.problem.text
    assert "return F.relu(self.norm(self.conv(x)) + x)" in block.problem.text
    assert declared_defaults(block.problem) == {"precision": "default", "mode": "eval"}
    (drawn,), (output,) = run(block, channels=6, batch_size=3)
    assert (output.shape, drawn.is_contiguous(memory_format=torch.channels_last)) == ((3, 6, 7, 7), True)

    other, _ = find(Net().eval().to(memory_format=torch.channels_last), torch.randn(2, 3, 16, 16) * 3)
    assert {region.problem.text for region in regions} == {region.problem.text for region in other}, "it holds values"


def test_a_plain_function_is_divided_by_its_repeats():
    weights = [nn.Parameter(torch.randn(8, 8)) for _ in range(8)]

    def layers(x, *, mask):
        for first, second in zip(weights[::2], weights[1::2], strict=True):
            x = x + torch.tanh(x @ first + mask) @ second
        return x

    (region,), _ = find(layers, {"x": X, "mask": torch.randn(4, 8)})
    assert (len(region.labels), region.problem.text.count("nn.Parameter")) == (4, 2)


def test_sizes_that_differ_between_examples_become_axes():
    def pooled(self, x):
        y = self.linear(x)[:, ::2]
        return (y.reshape(len(x), y.shape[1], 2, 4) * x.shape[1] ** -0.5).softmax(1).flatten(0, 1) + 1

    (region,), _ = find(Custom(pooled), torch.randn(1, 6, 8), [torch.randn(5, 4, 8), torch.randn(3, 11, 8)])
    assert axes_of(region.problem.source) == {"batch_size": (1, 5), "length": (4, 11)}
    module = load_problem(region.problem)
    assert module.get_inputs()[0].shape == (1, 6, 8)
    assert module.Model(*module.get_init_inputs())(torch.randn(2, 9, 8)).shape == (10, 2, 4)


def attention(self, ids, mask, bias):
    x = self.table(ids)[:, None]
    x = x + F.scaled_dot_product_attention(self.linear(x), x, x, mask)
    return x + (x @ x.mT + bias).softmax(-1) @ x


def test_masks_and_indices_stay_masks_and_indices_at_every_size():
    def example(batch, length):
        causal = torch.ones(batch, 1, length, length).tril()
        return torch.randint(9, (batch, length)), causal.bool(), torch.zeros(batch, 1, 1, length).index_fill(3, torch.tensor(0), -1e4)  # fmt: skip

    regions, _ = find(Custom(attention, table=nn.Embedding(9, 8)), example(2, 5), [example(3, 7)])
    drawn = [tensor for region in regions for _ in range(8) for tensor in run(region, batch_size=4, length=13)[0]]
    masks = torch.cat([tensor for tensor in drawn if tensor.dtype == torch.bool])
    is_causal = ~masks.triu(1).flatten(1).any(1)
    assert 0 < is_causal.sum() < len(masks), "most are like the real one, and a kernel can't rely on that"
    assert masks.any(-1).all()
    assert torch.cat([tensor for tensor in drawn if tensor.shape == (4, 1, 1, 13)]).unique().tolist() == [-1e4, 0]
    assert torch.cat([tensor for tensor in drawn if tensor.dtype == torch.long]).unique().tolist() == list(range(9))


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(self.linear(x))


def test_types_and_autocast_give_the_precision():
    (inside,), _ = find(Custom(under_autocast), X)
    with torch.autocast("cpu", torch.bfloat16):
        (outside,), _ = find(Custom(lambda self, x: F.gelu(self.linear(x))), X)
    assert (inside.problem, inside.precision, run(inside)[1][0].dtype) == (outside.problem, "native", torch.bfloat16)
    (mixed,), _ = find(Custom(lambda self, x: self.linear(x.float()).to(x.dtype)), X.bfloat16())
    assert (mixed.precision, run(mixed)[0][0].dtype) == ("native", torch.bfloat16)
    (half,), _ = find(nn.Linear(8, 8).bfloat16(), X.bfloat16())
    assert half.precision == "bf16"


def overwriting(self, x):
    y = self.linear(x)
    y[:, :4] = y[:, 4:] * 2
    y.mT.mul_(3)
    return F.pad(y, (1, 1)) - 1


@pytest.mark.parametrize(
    "function",
    [
        overwriting,
        lambda self, x: self.linear(x).relu_().add_(x).max(1),
        lambda self, x: torch.mul(*self.linear(x).chunk(2, -1)).sum(dim=None),
        lambda self, x: (-self.linear(x)) ** 2 - (x - (-1)) * torch.tensor([1.0, float("inf")]).min() + torch.arange(8),
        lambda self, x: (
            self.linear(self.linear(x) / self.scale + self.scale.log()).masked_fill(x > 0, -torch.inf).exp()
        ),
    ],
)
def test_unusual_code_prints_as_one_region(function):
    regions, left = find(Custom(function, scale=torch.rand(8) + 0.1), X)
    assert (len(regions), left) == (1, [])
    run(regions[0])


@torch.library.custom_op("fusewright_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda self, y: twice(y), "twice.default, which is no ordinary operator"),
        (lambda self, y: F.dropout(y), "random numbers"),
        (lambda self, y: self.cache.add_(y), "writes to a tensor that outlives it"),
        (lambda self, y: self.norm(y), "writes to a tensor that outlives it"),
    ],
)
def test_an_effect_ends_a_region_and_changes_nothing_of_the_callers(middle, reason):
    model = Custom(lambda self, x: (middle(self, self.linear(x).sin()) * random.random()).cos(), cache=torch.zeros(4, 8), norm=nn.BatchNorm1d(8)).train()  # fmt: skip
    before, states = [tensor.clone() for tensor in tensors_in(model)], (torch.get_rng_state(), random.getstate())
    regions, left = find(model, X)
    assert [region.reason for region in left if reason in region.reason]
    assert "linear_sin" in {region.problem.name.rpartition("_")[0] for region in regions}
    torch.testing.assert_close((tensors_in(model), torch.get_rng_state()), (before, states[0]), rtol=0, atol=0)
    assert random.getstate() == states[1]


class Breaking(Block):
    def forward(self, x):
        y = super().forward(x)
        return y.sin() if y.sum() >= 0 else y


def test_graph_breaks_keep_repeats_together_and_leave_nothing_compiled():
    regions, _ = find(nn.Sequential(*(Breaking(4) for _ in range(3))).eval(), torch.randn(2, 4, 5, 5))
    block = next(region for region in regions if region.problem.name.startswith("conv2d_batch_norm_relu"))
    assert block.labels == ["0.conv > norm", "1.conv > norm", "2.conv > norm"]
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Breaking.forward.__code__)


@pytest.mark.parametrize("static", [False, True])
def test_a_key_value_cache_is_an_input_or_a_boundary_and_stays_as_it_is(static):
    from transformers import DynamicCache, StaticCache

    model = tiny_llama(layers=2)
    cache = StaticCache(config=model.config, max_cache_len=8) if static else DynamicCache(config=model.config)
    with torch.no_grad():
        model(torch.randint(50, (1, 4)), past_key_values=cache)
    before = [tensor.clone() for tensor in tensors_in(cache)]
    regions, left = find(model, {"input_ids": torch.randint(50, (1, 1)), "past_key_values": cache})
    torch.testing.assert_close(tensors_in(cache), before, rtol=0, atol=0)
    assert cache.get_seq_length() == 4
    in_layers = [region for region in regions if "layers" in region.labels[0]]
    assert ([len(region.labels) for region in in_layers], len(left)) == (([2, 2, 2], 1) if static else ([2, 2], 0))


class Elementwise(nn.Module):
    def forward(self, x):
        y = x
        for _ in range(6):
            y = y * 1.1 + x
        return y


def test_work_that_torch_compile_fuses_counts_as_one_pass():
    subject = Subject(Elementwise(), X)
    with subject.at_work():
        finder = Finder(subject, NOWHERE, against_compile=True)
        (region,) = finder.find()
        (place,) = region.places
        for node in place.nodes:
            place.flow.steps[node].ms = 1
        costs = finder._costs
        assert (costs.eager_ms(place), costs.compiled_ms(place)) == (12, costs.floor_ms(place))
