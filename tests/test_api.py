"""`optimize` and `evaluate`, with real kernels."""

import json
import os
import re
import shlex
import subprocess
import sys
import warnings

import pytest
import torch
from commands import ROOT
from sources import Task
from test_export import load
from test_parts import Net
from torch import nn

from agent import evaluate, optimize
from agent.export.runtime.sites import FallbackWarning
from agent.model import choosing, finding
from evaluator import MachineError, ProblemError, UsageError

QUICK = {"baselines": ["eager"], "progress": None}


@pytest.fixture
def without_races(monkeypatch):
    """What wins on layers this small is noise, so every part is searched and every kernel counts as faster."""
    monkeypatch.setattr(choosing, "is_faster", lambda *_: True)
    monkeypatch.setattr(finding, "LEAST_SHARE", 0)


def run_example(name, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, ROOT / "examples" / name], cwd=folder, env=environment, capture_output=True, text=True)  # fmt: skip
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_of_optimize(tmp_path):
    output = run_example("optimize_a_model.py", tmp_path)
    assert "0 (Block), 1 (Block), 2 (Block)" in output
    assert re.search(r"alone: .* ms, .*x eager, .*x torch.compile", output)
    assert float(re.search(r"difference is (.*)\.", output)[1]) < 0.01
    assert callable(load(tmp_path / "fast.py").patch)


def test_the_example_of_evaluate(tmp_path):
    rows = [line.split()[:2] for line in run_example("reward.py", tmp_path).splitlines()]
    assert [(float(score) > 0, status) for score, status in rows] == [(True, "verified"), (False, "incorrect"), (False, "crashed")]  # fmt: skip


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True])
def test_a_model_with_blocks_and_chains(tmp_path, without_races, training, device):
    def make():
        torch.manual_seed(0)
        return Net().to(device).train(training)

    model, plain, x = make(), make(), torch.randn(4, 3, 16, 16, device=device)
    result = optimize(model, (x,), workspace=tmp_path, **QUICK)
    assert [part.swapped for part in result.parts] == [True] * 3, result
    assert result.times_ms.keys() == {"eager", "fused"}
    assert not list(tmp_path.rglob("*.pt"))
    assert "forward" not in vars(model)
    assert list(map(id, result.model.state_dict(keep_vars=True).values())) == list(map(id, model.state_dict(keep_vars=True).values()))  # fmt: skip

    result.save(tmp_path / "fast.py")
    close = {"rtol": 1e-4, "atol": 1e-4} if device == "cpu" else {"rtol": 0.02, "atol": 0.02}
    saved = load(tmp_path / "fast.py").patch(make())
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Running the original")
        for _ in range(2):
            wanted = plain(x), plain.state_dict()
            for fast in (result.model, saved):
                torch.testing.assert_close((fast(x), fast.state_dict()), wanted, **close)
        with torch.profiler.profile() as profiler:
            saved(x)
        assert not {"aten::batch_norm", "aten::max_pool2d"} & {event.name for event in profiler.events()}
        graphs = []
        compiled = torch.compile(result.model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)  # fmt: skip
        torch.testing.assert_close(compiled(x), plain(x), **close)
        assert graphs[0].count(".run.default(") == (1 if training else 5)  # no kernel updates buffers there
    with pytest.warns(FallbackWarning, match="gradients") as caught:
        result.model(x).sum().backward()
    assert (len(caught), model.stem.weight.grad is not None) == (1, True)


def test_a_kernel_that_slows_the_model_is_dropped_and_no_value_reaches_the_proposer(tmp_path):
    """The proposer's first reply is wrong, its second leaks what it is given, and its third is right and slow."""
    bodies = [
        "return x * self.linear_weight[0]",
        "raise ValueError(self.linear_weight.tolist(), x.tolist(), x.mul(1e5).int())",
        "return sum(torch.nn.functional.linear(x, self.linear_weight) / 64 for _ in range(64))",
    ]
    (tmp_path / "proposer.py").write_text(f"""
import pathlib, sys
folder = pathlib.Path(__file__).parent
number = len(list(folder.glob("prompt*")))
(folder / f"prompt{{number}}").write_text(sys.stdin.read())
print('''import torch
class ModelNew(torch.nn.Module):
    def __init__(self, linear_weight):
        super().__init__()
        self.linear_weight = torch.nn.Parameter(linear_weight)
    def forward(self, x):
        ''' + {bodies!r}[number])
""")
    model, x = nn.Linear(4, 4, bias=False).eval(), torch.full((2, 4), 0.654321)
    nn.init.constant_(model.weight, 0.123456)
    command = shlex.join([sys.executable, str(tmp_path / "proposer.py")])
    result = optimize(model, x, command=command, turns=3, width=1, fuser=False, workspace=tmp_path, **QUICK)

    (part,) = result.parts
    assert (part.verdict.verified, part.swapped, "not measurably faster" in part.reason) == (True, False, True)
    assert ("forward" in vars(result.model), result.speedups) == (False, {"eager": 1})
    last = (tmp_path / "prompt2").read_text()
    assert "is wrong on" in last
    assert "ValueError" in last
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path.name.startswith("prompt")]
    assert not re.search(r"12345|6543[12]|should be", "".join(texts))
    verdicts = [json.loads(path.read_text())["status"] for path in sorted(tmp_path.rglob("verdict.json"))]
    assert verdicts == ["incorrect", "crashed", "verified"]


def test_a_spent_budget_leaves_the_model_as_it_is(tmp_path):
    result = optimize(nn.GELU(), torch.randn(8), max_minutes=1e-9, workspace=tmp_path, **QUICK)
    assert "left as it is: the limit of 1e-09 minutes" in str(result)


def test_a_missing_compiler_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    with pytest.raises(MachineError, match=r"No C\+\+ compiler"):
        optimize(nn.GELU(), torch.randn(8), workspace=tmp_path, **QUICK)


X = torch.randn(2, 4)


@pytest.mark.parametrize(
    ("make", "inputs", "options", "message"),
    [
        (lambda: torch.relu, X, {}, "must be a torch.nn.Module"),
        (lambda: torch.compile(nn.ReLU()), X, {}, "compiled already"),
        (lambda: nn.LazyLinear(4), X, {}, "lazy layers"),
        (nn.ReLU, [1.0], {}, "holds no tensor"),
        (lambda: nn.Linear(4, 4, device="meta"), X, {}, "on cpu and meta"),
        (lambda: nn.Linear(5, 5), X, {}, "fails on example_inputs: RuntimeError"),
        (nn.ReLU, X, {"precision": "tf32"}, "takes no `precision`"),
        (nn.ReLU, X, {"turn": 2}, "Unknown setting 'turn'. Did you mean 'turns'"),
    ],
)
def test_optimize_names_the_cause_of_bad_input(tmp_path, make, inputs, options, message):
    with pytest.raises(UsageError, match=message):
        optimize(make(), inputs, workspace=tmp_path, **QUICK, **options)
    assert not list(tmp_path.iterdir())


def test_evaluate_takes_text_and_files_as_people_save_them(tmp_path):
    task = Task("return x * 2", "torch.randn(size)", top="size = 4")
    (file := tmp_path / "twice.py").write_text(task.problem.text, encoding="utf-16")
    options = {"device": "cpu", "baselines": ["eager"], "overrides": {"size": 6}}
    for problem in (file, "\ufeff" + task.problem.text.replace("\n", "\r\n")):
        assert evaluate(problem, task.candidate("return x.view(6) + x"), **options).verified
    assert evaluate(task.problem, "I can't help with that.", **options).status == "no_code"
    with pytest.raises(ProblemError, match="not valid Python"):
        evaluate("class Model(\n", task.candidate())
    with pytest.raises(UsageError, match="Did you mean 'softmax'"):
        evaluate("sofmax", task.candidate())
