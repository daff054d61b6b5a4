"""Kernels with a backward pass, in a model: however it is trained, its gradients are the plain one's."""

import copy
import gc
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from sources import module_text
from stand_ins import calls_of, kernel_for
from torch import nn
from torch.utils.checkpoint import checkpoint

from agent.export.runtime.kernels import FallbackWarning, architecture_of
from agent.export.runtime.patch import decisions_of, patch
from agent.export.runtime.plans import PLANS, FixedPlan
from agent.export.writing import file_text
from agent.graph.blocks import load_source

LAYERS = "self.linear, self.norm = nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)"
# It saves an input, a view of a weight, an output and tensors of its own.
FUNCTION = """
import weakref
CALLS, SAVED = [], []


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        CALLS.append("forward")
        gate = (x @ weight.T).sigmoid()
        out = x * gate
        SAVED.append(weakref.ref(gate.untyped_storage()))
        ctx.save_for_backward(x, weight.T, gate, out)
        ctx.one = 1
        return out

    @staticmethod
    def backward(ctx, upstream):
        CALLS.append("backward")
        x, transposed, gate, out = ctx.saved_tensors
        inner = upstream * out * (ctx.one - gate)
        return upstream * gate + inner @ transposed.T, inner.T @ x if ctx.needs_input_grad[1] else None
"""
FORWARD, CALL = "self.norm(x * self.linear(x).sigmoid())", "self.norm(Gate.apply(x, self.linear.weight))"


def step_kernel(function=FUNCTION, forward=FORWARD, call=CALL, layers=LAYERS):
    kernel = kernel_for(layers, f"return {forward}", "torch.randn(n, 6)", axes={"n": (2, 16)})
    source = module_text("ModelNew", layers, f"return {call}", "x", function)
    return replace(kernel, signature=replace(kernel.signature, training=True), source=source, backward=True)


KERNEL = step_kernel()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.scale = nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)

    def forward(self, x):
        return self.scale(self.gated(x)).relu_()

    def gated(self, x):
        return torch.sigmoid(self.mix(x)) * x


class Network(nn.Module):
    def __init__(self, layer=Layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList([layer(), layer()]), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x.cos())
        return x


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


def pair(plain=None, kernel=KERNEL, compiler=None, **options):
    plain = plain or Network()
    fast = patch(copy.deepcopy(plain), [kernel])
    return plain, torch.compile(fast, backend=compiler, **options) if compiler else fast


def train_alike(plain, fast, rows=(5, 5), kernel=KERNEL, needs_input=True):
    """Two forward passes before their backward passes, and a fused optimiser's step, twice. Returns the kernel's
    calls in the second round."""
    optimisers = [torch.optim.SGD(model.parameters(), lr=0.1, fused=True) for model in (plain, fast)]
    for _ in range(2):
        calls_of(kernel).clear()
        batches, states = [torch.randn(count, 6) for count in rows], []
        for model, optimiser in zip((plain, fast), optimisers, strict=True):
            inputs = [x.clone().requires_grad_(needs_input) for x in batches]
            for loss in [model(x).sin().sum() for x in inputs]:
                loss.backward()
            states.append([[each.grad for each in (*inputs, *model.parameters())], list(model.buffers())])
            optimiser.step()
            optimiser.zero_grad()
        torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)
    return calls_of(kernel).count("forward"), calls_of(kernel).count("backward")


@pytest.mark.parametrize("compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_accumulation_a_fused_optimiser_and_running_statistics(compiler):
    assert train_alike(*pair(compiler=compiler)) == (4, 4)


def test_sizes_that_vary():
    assert train_alike(*pair(compiler="aot_eager", dynamic=True), rows=(5, 9)) == (4, 4)


def test_frozen_parameters():
    plain = Network()
    plain.layers[1].mix.requires_grad_(False)
    plain.layers[0].scale.requires_grad_(False)
    assert train_alike(*pair(plain), needs_input=False) == (4, 4)


@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", False), ("aot_eager", True), (None, False)])
def test_checkpointing_runs_the_forward_pass_again(compiler, dynamic):
    plain = Network(call=lambda layer, x: checkpoint(layer.gated, x, use_reentrant=False))
    kernel = step_kernel(forward="x * self.linear(x).sigmoid()", call="Gate.apply(x, self.linear.weight)")
    assert train_alike(*pair(plain, kernel, compiler, dynamic=dynamic), kernel=kernel) == (8, 4)


def test_checkpointing_repeats_the_dropout_masks():
    plain = Network(
        call=lambda layer, x: checkpoint(lambda x: torch.dropout(layer.gated(x), 0.5, True), x, use_reentrant=False)
    )
    kernel = step_kernel(forward="x * self.linear(x).sigmoid()", call="Gate.apply(x, self.linear.weight)")
    x, gradients = torch.randn(5, 6, requires_grad=True), []
    for model in pair(plain, kernel):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(model(x).sin().sum(), x))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert "backward" in calls_of(kernel)


def test_autocast():
    class Model(Layer):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.gated(x)

    function = "CALLS = []\ndef gated(x, layer):\n    with torch.autocast('cpu', torch.bfloat16):\n        return x * layer(x).sigmoid()"
    kernel = step_kernel(function, call="CALLS.append('forward') or gated(x, self.linear)")
    problem = kernel.signature.problem.replace(FORWARD, "gated(x, self.linear)") + function
    kernel = replace(kernel, signature=replace(kernel.signature, problem=problem))
    assert train_alike(*pair(Model(), kernel), kernel=kernel)[0] == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_was_saved_is_freed(dynamic):
    _, fast = pair(compiler="aot_eager", dynamic=dynamic)
    saved = load_source(KERNEL.source).SAVED
    fast(torch.randn(5, 6))
    gc.collect()
    gc.disable()
    try:
        loss = fast(torch.randn(5, 6)).sum()
        assert [bool(each()) for each in saved[-4:]] == [False, False, True, True]
        loss.backward()
        assert not any(map(weakref.ref.__call__, saved))
    finally:
        gc.enable()


def test_a_tensor_outside_save_for_backward_is_not_taken_from_another_call():
    kernel = step_kernel(FUNCTION.replace("ctx.one = 1", "ctx.rest = 1 - gate").replace("ctx.one - gate", "ctx.rest"))
    before = set(PLANS)
    assert train_alike(*pair(kernel=kernel), kernel=kernel) == (4, 4)
    assert {isinstance(PLANS[key], FixedPlan) for key in PLANS.keys() - before} == {False}


def test_a_saved_pointwise_filter_in_channels_last():
    layers = "self.conv = nn.Conv2d(6, 6, 1).to(memory_format=torch.channels_last)"
    forward = "self.conv(x[..., None, None]).tanh()"
    kernel = step_kernel("CALLS = []", forward, f"CALLS.append('forward') or {forward}", layers)
    plain = load_source(module_text("Model", layers, f"return {forward}", "x")).Model()
    assert train_alike(*pair(plain, kernel), kernel=kernel)[0] == 2


def test_a_second_derivative_is_refused():
    x = torch.randn(5, 6, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        torch.autograd.grad(pair()[1](x).sum(), x, create_graph=True)


class Detaching(Layer):
    def gated(self, x):
        return torch.sigmoid(self.mix(x.detach())) * x


class WithoutGradients(Layer):
    def gated(self, x):
        with torch.no_grad():
            gate = torch.sigmoid(self.mix(x))
        return gate * x


@pytest.mark.parametrize(
    ("layer", "kernel", "reason"),
    [
        (Detaching, KERNEL, "a gradient is stopped in it"),
        (WithoutGradients, KERNEL, "a gradient is stopped in it"),
        (Layer, step_kernel(forward=FORWARD.replace("linear(x)", "linear(x.detach())")), "its problem stops"),
        (Layer, step_kernel(FUNCTION.replace("inner.T @ x", "inner.T @ out")), "wrong on this machine"),
        (Layer, step_kernel(layers=LAYERS.replace("1d(6)", "1d(6, momentum=0.5)")), "other settings"),
        (Layer, replace(KERNEL, backward=False), "gradients are needed"),
    ],
)
def test_where_gradients_would_differ_the_kernel_is_left_out(layer, kernel, reason):
    plain, fast = pair(Network(layer), kernel)
    with pytest.warns(FallbackWarning, match=reason):
        assert train_alike(plain, fast, kernel=kernel) == (0, 0)


def test_statistics_are_updated_once_where_the_norms_result_is_also_used_elsewhere():
    class Leaking(Layer):
        def forward(self, x):
            y = self.scale(x)
            return y.tanh() + F.softplus(y)

    kernel = step_kernel(forward="self.norm(x).tanh()", call="CALLS.append('forward') or self.norm(x).tanh()")
    assert train_alike(*pair(Leaking(), kernel), kernel=kernel)[0] == 2


def test_a_saved_file_trains_and_leaves_validation_alone():
    plain = Network()
    fast = load_source(file_text([KERNEL])).patch(copy.deepcopy(plain))
    assert train_alike(plain, fast) == (4, 4)
    with torch.no_grad():
        torch.testing.assert_close(fast.eval()(x := torch.randn(5, 6)), plain.eval()(x), atol=1e-3, rtol=1e-3)
    assert decisions_of(fast) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_cuda_graphs_replay_both_passes_at_fixed_sizes(dynamic):
    kernel = replace(KERNEL, architecture=architecture_of(torch.device("cuda")))
    plain, fast = pair(Network().cuda(), kernel, "inductor", mode="reduce-overhead", dynamic=dynamic)
    for _ in range(5):  # warm-up, recording and replays
        calls_of(kernel).clear()
        x, states = torch.randn(5, 6, device="cuda"), []
        for model in (plain, fast):
            gradients = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
            states.append([gradients, list(model.buffers())])
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.data -= 0.1 * gradient
        torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)
    assert len(calls_of(kernel)) == (4 if dynamic else 0)


class Tied(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.layer, self.options = Layer(), options

    def forward(self, words):
        return self.layer(F.embedding(words, self.layer.mix.weight, **self.options).sum(1))


@pytest.mark.parametrize(
    ("options", "joined"), [({}, True), ({"padding_idx": -2}, True), ({"scale_grad_by_freq": True}, False)]
)
def test_a_tied_embedding_adds_its_gradient_into_the_kernels(options, joined):
    plain, words, upstream = Tied(options), torch.randint(5, (8, 3)), torch.randn(8, 6)
    fast = patch(copy.deepcopy(plain), [KERNEL])
    with torch.profiler.profile() as profiler:
        got = torch.autograd.grad(fast(words), list(fast.parameters()), upstream)
    torch.testing.assert_close(got, torch.autograd.grad(plain(words), list(plain.parameters()), upstream))
    assert [each.replaced for each in decisions_of(fast)] == [True]
    assert any(event.name == "aten::embedding_dense_backward" for event in profiler.events()) != joined
