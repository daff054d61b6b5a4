"""Whatever is done to a patched model, it equals the plain one."""

import copy
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from stand_ins import calls_of, kernel_for
from torch import nn

from agent.export.runtime.kernels import FallbackWarning
from agent.export.runtime.patch import decisions_of, patch

# It folds the norm into the matrix, and keeps the result until a `_version` changes, as the judge allows.
FOLDING = """
def fold(self):
    weights = [self.linear.weight, self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var]
    key = [(weight.data_ptr(), weight._version) for weight in weights]
    if getattr(self, "key", None) != key:
        CALLS.append("derived")
        scale = self.norm.weight / (self.norm.running_var + 1e-5).sqrt()
        self.key, self.folded = key, (self.linear.weight * scale[:, None], self.norm.bias - self.norm.running_mean * scale)
    return self.folded
"""
KERNEL = kernel_for(
    "self.linear, self.norm = nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)",
    "return self.norm(self.linear(x)).relu() / 2",
    "torch.randn(n, 6)",
    axes={"n": (2, 16)},
    result=f"F.linear(*inputs, *fold(self)).relu() / 2\n{FOLDING}",
)
TAIL = kernel_for("", "return x.sin().exp()", "torch.randn(4, 6)")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6))
        self.activation, self.config = F.relu, SimpleNamespace(temperature=2)

    def forward(self, x):
        return (self.activation(self.layers(x)) / self.config.temperature).sin().exp()


def pair(**options):
    plain = Network().eval()
    return plain, patch(copy.deepcopy(plain), [KERNEL], **options)


def fused_step(model):
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    model(torch.randn(4, 6).to(next(model.parameters()))).sum().backward()
    optimiser.step()
    optimiser.zero_grad()


def recalibrate(model):
    with torch.no_grad():
        model.layers.train()(3 * torch.randn(4, 6).to(next(model.parameters())) + 2)
    model.eval()


ACTIONS = {
    "fused step": fused_step,
    "recalibrate": recalibrate,
    "write through .data": lambda model: model.layers[0].weight.data.add_(0.1),
    "load": lambda model: model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}),
    "new parameter": lambda model: setattr(model.layers[1], "bias", nn.Parameter(model.layers[1].bias.detach() - 1)),
    "add a bias": lambda model: setattr(model.layers[0], "bias", nn.Parameter(torch.ones_like(model.layers[1].bias))),
    "eps": lambda model: setattr(model.layers[1], "eps", 0.5),
    "temperature": lambda model: setattr(model.config, "temperature", 3),
    "activation": lambda model: setattr(model, "activation", F.relu6 if model.activation is F.relu else F.relu),
    "append": lambda model: model.layers.append(nn.Tanh()),
    "hook": lambda model: model.layers[0].register_forward_hook(lambda *given: given[2] * 2),
    "double": nn.Module.double,
    "float": nn.Module.float,
}


@pytest.mark.slow
def test_any_sequence_of_actions_leaves_it_equal_to_the_plain_one():
    class Models(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.models = pair()

        @rule(action=st.sampled_from(list(ACTIONS)))
        def act(self, action):
            for model in self.models:
                torch.manual_seed(1)
                ACTIONS[action](model)

        @rule()
        def copy_them(self):
            self.models = copy.deepcopy(self.models)

        @invariant()
        def they_agree(self):
            x = torch.randn(4, 6).to(next(self.models[0].parameters()))
            with torch.no_grad():
                torch.testing.assert_close(self.models[1](x), self.models[0](x), atol=1e-3, rtol=1e-3)

    seeded = settings(max_examples=12, stateful_step_count=5, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))  # fmt: skip
    before = len(calls_of(KERNEL))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        run_state_machine_as_test(Models, settings=seeded)
    assert len(calls_of(KERNEL)) > before + 24


@pytest.mark.parametrize("action", ACTIONS)
def test_each_action_alone(action):
    x = torch.randn(4, 6)
    plain, patched = pair()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for model in (plain, patched):
            with torch.no_grad():
                model(x)
            torch.manual_seed(0)
            ACTIONS[action](model)
        x = x.to(next(plain.parameters()))
        with torch.no_grad():
            torch.testing.assert_close(patched(x), plain(x), atol=1e-4, rtol=1e-4)
    only_weights = action in ("fused step", "recalibrate", "write through .data", "load", "new parameter", "float")
    assert any(decision.replaced for decision in decisions_of(patched)) == only_weights


@torch.no_grad()
@pytest.mark.parametrize("frozen", [False, True])
def test_only_frozen_weights_are_derived_once(frozen):
    plain, patched = pair(frozen=frozen)
    patched(x := torch.randn(4, 6))
    calls_of(KERNEL).clear()
    torch.testing.assert_close(patched(x), plain(x))
    assert calls_of(KERNEL) == [[(4, 6)]] + ([] if frozen else ["derived"])


def test_first_calls_from_several_threads_with_other_weights():
    pairs, wrong = [pair() for _ in range(3)], []

    @torch.no_grad()
    def serve(plain, patched):
        for x in torch.randn(20, 4, 6):
            if not torch.allclose(patched(x), plain(x), atol=1e-4):
                wrong.append(x)

    torch.compiler.reset()
    limit = torch._dynamo.config.recompile_limit
    threads = [threading.Thread(target=serve, args=models) for models in pairs * 2]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not wrong and all(decisions_of(patched)[0].replaced for _, patched in pairs)
    assert torch._dynamo.config.recompile_limit == limit


@torch.no_grad()
def test_a_second_patch_adds_to_the_first():
    plain, patched = pair()
    torch.testing.assert_close(patch(patched, [TAIL])(x := torch.randn(4, 6)), plain(x))
    assert [decision.replaced for decision in decisions_of(patched)] == [True, True]


@torch.no_grad()
def test_the_warning_names_the_module_and_the_shape():
    model = patch(nn.Sequential(nn.Identity(), Network()).eval(), [KERNEL])
    with pytest.warns(FallbackWarning, match=r"of 1 \(block\) on float32\[17, 6\], because .* n 2\.\.16"):
        model(torch.randn(17, 6))
