"""How a model is divided into problems, and how the whole of it is checked. No kernel is built here."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agent.model import finding
from agent.model.checking import Truth
from agent.model.finding import Finder
from agent.model.subject import Subject
from evaluator.runner.loading import load_problem


@pytest.fixture(autouse=True)
def every_part_counts(monkeypatch):
    monkeypatch.setattr(finding, "LEAST_SHARE", 0)  # the shares of layers this small are noise


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.pool = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)
        self.blocks = nn.ModuleList(Block(8) for _ in range(3))
        self.gain, self.head = nn.Parameter(torch.randn(8)), nn.Linear(8, 5)
        self.lock = threading.Lock()

    def forward(self, x):
        x = self.pool(F.relu(self.norm(self.stem(x))))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)) * self.gain)


class Function(nn.Module):
    def __init__(self, function, **held):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)
        for name, value in held.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def find(model, *inputs, **named):
    subject = Subject(model, inputs, named)
    with subject.at_work():
        finder = Finder(subject)
        return finder, *finder.find()


def run_problem(finder, part, folder):
    with torch.no_grad():
        module = load_problem(finder.problem(part, folder))
        return module.Model(*module.get_init_inputs())(*module.get_inputs())


def test_repeated_blocks_are_one_part_and_the_rest_are_chains():
    _, parts, declined = find(Net().eval(), torch.randn(2, 3, 16, 16))
    assert sorted([place.label for place in part.places] for part in parts) == [
        ["blocks.0 (Block)", "blocks.1 (Block)", "blocks.2 (Block)"],
        ["head"],
        ["stem > norm > pool"],
    ]
    assert not declined


@pytest.mark.parametrize("training", [False, True])
def test_a_problem_computes_what_its_part_does_and_the_model_is_untouched(tmp_path, training):
    model, x = Net().train(training), torch.randn(2, 3, 16, 16)
    before, random_state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    finder, parts, _ = find(model, x)
    stem = next(part for part in parts if part.places[0].label.startswith("stem"))
    got = run_problem(finder, stem, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (stem.training, len(stem.traced.updated)) == (training, 3 * training)
    torch.testing.assert_close(got, model.pool(F.relu(model.norm(model.stem(x)))))


def test_the_text_holds_no_values_and_runs_without_them(tmp_path):
    models = [Net().eval() for _ in range(2)]
    found = [find(model, torch.randn(2, 3, 16, 16)) for model in models]
    assert len({frozenset((part.name, part.traced.text) for part in parts) for _, parts, _ in found}) == 1
    finder, parts, _ = found[0]
    for part in parts:
        with torch.no_grad():
            problem = finder.problem(part, tmp_path)
            (tmp_path / f"{part.name}.pt").unlink()
            module = load_problem(problem)
            assert module.Model(*module.get_init_inputs())(*module.get_inputs()).isfinite().all()


def attention(self, x, *, mask, scale=None):
    y = F.scaled_dot_product_attention(self.drop(self.linear(x)), x, x, mask)
    return {"y": (y * torch.tensor([1.0, float("inf")]).min() + self.table + torch.arange(8), None), "scale": scale}


def test_keywords_nests_literals_and_tensor_attributes(tmp_path):
    model = Function(attention, drop=nn.Dropout(), table=torch.randn(8)).eval()
    x, named = torch.randn(2, 8, 4).mT, {"mask": torch.ones(4, 4).tril().bool().expand(2, 4, 4), "scale": 0.5}
    finder, (part,), _ = find(model, x, **named)
    problem = load_problem(finder.problem(part, tmp_path))
    (x, mask), (_, other_mask) = problem.get_inputs(), problem.get_inputs()
    torch.testing.assert_close(problem.Model(*problem.get_init_inputs())(x, mask), model(x, mask=mask)["y"][0])
    assert not torch.equal(mask, other_mask), "a kernel could assume the mask"
    assert "add_table" in part.traced.parameters


def remembering(self, x):
    self.last = self.linear(x)
    return self.last * 2


OUTSIDE = torch.randn(8)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: self.linear(x) if x.sum() > 0 else -self.linear(x), "can't be traced"),
        (lambda self, x: self.linear(x)[x > 0], "depends on the values"),
        (lambda self, x: F.dropout(self.linear(x)), "random numbers"),
        (lambda self, x: self.linear(x.relu_()), "overwrites its input"),
        (lambda self, x: (self.linear(x), x[0]), "share memory"),
        (lambda self, x: self.linear(x).max(1), "returns a max"),
        (lambda self, x: self.linear(x) * OUTSIDE, "neither an input nor an attribute"),
        (remembering, "keeps state between calls, in last"),
    ],
)
def test_a_part_that_cannot_be_replaced_says_why_and_its_layers_still_can(function, reason):
    _, parts, declined = find(Function(function).eval(), torch.randn(4, 8))
    assert [(result.places, reason in result.reason) for result in declined] == [(["the model (Function)"], True)]
    assert [place.path for part in parts for place in part.places] == ["linear"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_left_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), torch.jit.script(nn.Tanh())).eval()
    _, parts, declined = find(model, torch.randn(4, 8))
    assert ([part.places[0].label for part in parts], declined[0].reason) == (
        ["0 > 1"],
        "it holds a TorchScript module",
    )


def test_a_hook_keeps_its_layer_out_of_any_kernel():
    model, seen = Block(4).eval(), []
    model.conv.register_forward_hook(lambda *given: seen.append(given[2].shape))
    _, parts, declined = find(model, torch.randn(2, 4, 8, 8))
    assert "hook" in declined[0].reason
    assert {place.label for part in parts for place in part.places} == {"conv (Conv2d)", "norm > relu"}
    assert seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_the_whole_models_check_passes_the_model_and_fails_a_small_fault(training, dtype):
    model = nn.Sequential(Block(4), nn.Dropout(), Block(4)).train(training).to(dtype)
    subject = Subject(model, torch.randn(4, 4, 8, 8, dtype=dtype), None)
    with subject.at_work():
        truth = Truth(subject)
        assert truth.objection(truth.results(subject.copy())) == ""
        (faulty := subject.copy())[2].norm.eps = 1e-3 if dtype == torch.float32 else 1.0
        assert "not correct" in truth.objection(truth.results(faulty))
        (stale := subject.copy())[0].norm.momentum = 0.0
        assert bool(truth.objection(truth.results(stale))) == training
