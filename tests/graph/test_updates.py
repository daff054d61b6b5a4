"""A kernel takes over a cache's update in place only where nothing can tell."""

import pytest
import torch
from stand_ins import Spliced, kernel_for
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code

from agent.export.runtime.splicing import splice


@pytest.fixture(scope="module")
def caching():
    forward = """
        cache.index_add_(1, place, (x * scale)[:, None])
        return cache.sum(1).tanh()
    """
    inputs = "torch.randn(batch, 4), torch.randn(batch, 4), torch.randn(batch, 5, 4), torch.tensor([2])"
    return kernel_for("pass", forward, inputs, "x, scale, cache, place", axes={"batch": (1, 8)})


def step(x, scale, cache, place):
    return cache.index_add_(1, place, (scale * x).unsqueeze(1)).sum(1).tanh()


def twice(x, scale, cache, place):
    other = x.new_ones(x.shape[0], 5, 4)
    return step(step(x, scale, cache, place), scale, other, place), other


def read_before(x, scale, cache, place):
    y = (x * scale)[:, None]
    old = cache.exp()
    return cache.index_add_(1, place, y).sum(1).tanh(), old


def read_after(x, scale, cache, place):
    return step(x, scale, cache, place), cache.exp()


def not_in_place(x, scale, cache, place):
    return cache.index_add(1, place, (x * scale)[:, None]).sum(1).tanh()


def in_another_layout(x, scale, cache, place):
    return step(x, scale, cache.flip(1).mT.contiguous().mT, place)


def inputs(batch, scales):
    return torch.randn(batch, 4), torch.randn(scales, 4), torch.randn(batch, 5, 4), torch.tensor([3])


@pytest.mark.parametrize(
    ("function", "kernels"),
    [(step, 1), (twice, 2), (read_after, 1), (read_before, 0), (not_in_place, 0), (in_another_layout, 0)],
)
def test_a_cache_ends_as_the_network_leaves_it(caching, function, kernels):
    assert Spliced(function, caching).check(*inputs(3, 3)) == kernels


@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (3, False), (3, True)])
def test_one_row_serves_the_batch(caching, batch, dynamic):
    assert Spliced(twice, caching, dynamic=dynamic).check(*inputs(batch, 1)) == 2


def test_counters_advance_together_unless_they_are_read_again(caching):
    def counting(x, scale, cache, place, *counters):
        for counter in counters:
            counter.add_(1)
        return step(x, scale, cache, place) * counters[0]

    spliced = Spliced(counting, caching)
    assert spliced.check(*inputs(3, 3), *map(torch.tensor, (1, 2, 3))) == 1
    (together,) = spliced.graphs[0].graph.find_nodes(op="call_function", target=torch._foreach_add_)
    assert len(together.args[0]) == 2


@pytest.mark.slow
def test_inductor_runs_nothing_between_the_kernels(caching):
    def layers(x, scale, cache, place, other):
        scale = scale + 1
        return step(step(x, scale, cache, place), scale, other, place)

    def backend(graph, examples):
        splice(graph, [(caching, "")], frozen=False)
        return compile_fx(graph, examples)

    torch.compiler.reset()
    ours = (*inputs(3, 1), torch.randn(3, 5, 4))
    theirs = tuple(each.clone() for each in ours)
    with torch.no_grad():
        output, (code,) = run_and_get_code(torch.compile(layers, backend=backend), *ours)
    torch.testing.assert_close((output, ours), (layers(*theirs), theirs))
    _, *after_each_kernel = code.split("= torch.ops.fused")
    assert len(after_each_kernel) == 2 and not any("cpp_fused" in text for text in after_each_kernel)
