"""`optimize` from end to end, with the real judge."""

import json
import re
import runpy
import shlex
import sys
import time
import warnings

import pytest
import torch
from small_networks import Net, tiny_bert, tiny_llama, tokens
from torch import nn

from agent import optimize
from agent.export.runtime.kernels import FallbackWarning
from agent.export.runtime.patch import decisions_of
from agent.model import choosing, finding
from agent.options import load_options
from agent.search import manual
from agent.search.session import Session
from agent.store import catalogue
from agent.store.networks import load_network, network_files
from agent.store.runs import runs_of
from evaluator import MachineError, UsageError

QUICK = {"baselines": ["eager"], "progress": None}
OWN_CODE = """
import ctypes

library = ctypes.CDLL(None)
library.memcpy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class ModelNew(Model):
    '''The problem's own code, and a native call that stands for a kernel.'''

    def forward(self, *inputs):
        result = super().forward(*inputs).contiguous()
        out = torch.empty_like(result)
        library.memcpy(out.data_ptr(), result.data_ptr(), result.nbytes)
        return out
"""


@pytest.fixture
def any_kernel_wins(monkeypatch):
    """What wins on layers this small is noise, so every region counts and every right kernel is kept."""
    monkeypatch.setattr(choosing, "is_faster", lambda *_: True)
    monkeypatch.setattr(choosing, "_CLEAR_LOSS", 0)
    monkeypatch.setattr(choosing, "_SHARE_FOR_TIMING", 1e-9)
    monkeypatch.setattr("agent.model.timings._SECONDS_EACH", 0)
    monkeypatch.setattr(finding, "LEAST_SHARE", 0)


def kernels_run(model, *args, **kwargs):
    """The call's result, and how many places ran a kernel. Any fallback is an error."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        return model(*args, **kwargs), sum(decision.replaced for decision in decisions_of(model))


def submit_own_code(evaluator, workspace, result, operator):
    """As a coding agent would, for the region that has this operator, by the region's name."""
    (name,) = [part.problem for part in result.parts if operator in (part.problem or "")]
    listed = catalogue.load(name, workspace)
    options = load_options({"workspace": workspace, "device": "cpu", "baselines": "eager", **listed.defaults})
    session = Session(evaluator, listed.problem, options, resize=not listed.keeps_sizes)
    (attempt,) = manual.submit(session, [listed.problem.text + OWN_CODE], lambda *_: None).attempts
    assert attempt.verdict.verified, attempt.verdict.reason
    return name


class Chain(nn.Module):
    """Many passes over memory in eager mode, so the fuser's kernel wins by far."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(256), nn.Parameter(torch.zeros(256))

    def forward(self, x):
        y = self.norm(x)
        for _ in range(8):
            y = (y * 1.1 + 0.3).abs() / 2 - x * 0.1
        return y * self.gain.exp()


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_kernel_that_really_wins_is_kept_and_follows_the_weights(tmp_path_factory, frozen):
    workspace, lines = tmp_path_factory.getbasetemp() / "chain", []  # the second case finds the first one's kernel
    model, x = Chain().eval(), torch.randn(2048, 256)
    result = optimize(model, x, workspace=workspace, frozen=frozen, baselines=["eager"], progress=lines.append)
    assert ([part.swapped for part in result.parts], result.speedups["eager"] > 1) == ([True], True), result
    assert "forward" not in vars(model)
    assert re.match(r"\[\d+:\d\d, about \d+:\d\d left\] Trying", lines[-2])
    assert len(runs_of(workspace)) == 1
    record = load_network(*network_files(workspace))
    assert (record.finished, record.frozen, record.times_ms) == (True, frozen, result.times_ms)

    result.save(workspace / "fast.py")
    saved = runpy.run_path(str(workspace / "fast.py"))["patch"](Chain().eval())
    torch.testing.assert_close(kernels_run(saved, x), kernels_run(result.model, x))
    if not frozen:
        model.train()(x * 3 + 1).square().mean().backward()
        torch.optim.AdamW(model.eval().parameters(), lr=0.1, fused=True).step()
        model.gain.data += 1
    torch.testing.assert_close(kernels_run(result.model, x), (model(x).detach(), 1), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_with_blocks_and_chains(tmp_path, any_kernel_wins, device):
    model, x = Net().to(device).eval(), torch.randn(4, 3, 16, 16, device=device)
    result = optimize(model, (x,), workspace=tmp_path, max_parts=1, **QUICK)
    assert sorted(part.swapped or "max_parts" in part.reason for part in result.parts) == [True] * 3, result
    assert (result.times_ms.keys(), len(catalogue.regions(tmp_path))) == ({"eager", "fused"}, 3)
    assert list(map(id, result.model.state_dict(keep_vars=True).values())) == list(map(id, model.state_dict(keep_vars=True).values()))  # fmt: skip
    places = sum(len(part.places) for part in result.parts if part.swapped)
    close = 1e-4 if device == "cpu" else 0.02
    torch.testing.assert_close(kernels_run(result.model, x), (model(x).detach(), places), rtol=close, atol=close)
    with pytest.warns(FallbackWarning, match="gradients"):
        result.model(x).sum().backward()
    assert model.stem.weight.grad is not None


@pytest.mark.slow
def test_a_kernel_submitted_for_an_encoders_region_serves_padded_and_unpadded_batches(tmp_path, evaluator, any_kernel_wins):  # fmt: skip
    model, arguments = tiny_bert(), {"extra_examples": [tokens(6, 12)], "fuser": False, "workspace": tmp_path}  # fmt: skip
    name = submit_own_code(evaluator, tmp_path, optimize(model, tokens(2, 8), **arguments, **QUICK), "attention")
    result = optimize(model, tokens(2, 8), **arguments, **QUICK)
    assert [part.problem for part in result.parts if part.swapped] == [name], result
    for batch in (tokens(2, 8, padded=False), tokens(5, 11), tokens(3, 9)):
        output, count = kernels_run(result.model, **batch)
        torch.testing.assert_close((output[0], count), (model(**batch)[0].detach(), 2))


@pytest.mark.slow
def test_a_kernel_in_a_decoders_layers_gives_the_same_tokens_through_generate(tmp_path, evaluator, any_kernel_wins):
    model, prompt = tiny_llama(), torch.randint(3, 50, (1, 5))
    with torch.no_grad():
        cache = model(prompt).past_key_values
    step = {"input_ids": prompt[:, :1], "past_key_values": cache}
    arguments = {"extra_examples": [prompt], "fuser": False, "workspace": tmp_path}
    submit_own_code(evaluator, tmp_path, optimize(model, step, **arguments, **QUICK), "silu")
    result = optimize(model, step, **arguments, **QUICK)
    assert (cache.get_seq_length(), cache.layers[0].keys.dtype) == (5, torch.float32)
    greedy = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)  # the prompt and the single tokens both run the kernel
        assert torch.equal(result.model.generate(prompt, **greedy), model.generate(prompt, **greedy))
    assert sum(decision.replaced for decision in decisions_of(result.model)) == 1, result


def test_a_stored_kernel_is_verified_at_another_width_and_a_training_step_is_not_promised(tmp_path, evaluator, any_kernel_wins):  # fmt: skip
    arguments = {"fuser": False, "workspace": tmp_path, **QUICK}
    narrow = optimize(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(4, 8), **arguments)
    name = submit_own_code(evaluator, tmp_path, narrow, "tanh")
    wide = nn.Linear(12, 12)
    result = optimize(lambda x: (x @ wide.weight.T + wide.bias).tanh(), torch.randn(4, 12), **arguments)
    (part,) = result.parts
    assert (part.swapped, part.problem != name, "features = 12" in catalogue.load(part.problem, tmp_path).problem.text) == (True,) * 3  # fmt: skip
    assert kernels_run(result.model, torch.randn(4, 12))[1] == 1
    assert "a training step uses none" in str(result)
    assert "swapped in for calls without gradients" in str(result)


def scripted(folder, bodies):
    """A command whose replies have these bodies in turn. It hangs at `None`, until the file `go` exists."""
    (folder / "proposer.py").write_text(f"""
import pathlib, sys, time
folder = pathlib.Path(__file__).parent
number = len(list(folder.glob("prompt*")))
body = {bodies!r}[number]
while body is None and not (folder / "go").exists():
    (folder / "waiting").touch()
    time.sleep(0.1)
(folder / f"prompt{{number}}").write_text(sys.stdin.read())
print('''import torch
class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = torch.nn.Linear(features, features, bias=False)
    def forward(self, x):
        ''' + (body or "return x @ self.linear.weight.T"))
""")
    command = shlex.join([sys.executable, str(folder / "proposer.py")])
    return {"command": command, "turns": len(bodies), "width": 1, "fuser": False, "near_floor": 0, "workspace": folder, **QUICK}  # fmt: skip


def test_a_slow_kernel_is_dropped_and_no_value_reaches_the_proposer_or_the_workspace(tmp_path):
    slow = "return sum(torch.nn.functional.linear(x, self.linear.weight) / 64 for _ in range(64))"
    model, x = nn.Linear(4, 4, bias=False).eval(), torch.full((2, 4), 0.654321)
    nn.init.constant_(model.weight, 0.123456)
    leaking = "raise ValueError(self.linear.weight.tolist(), x.tolist())"
    result = optimize(model, x, **scripted(tmp_path, ["return x * self.linear.weight[0]", leaking, slow]))
    (part,) = result.parts
    assert (part.verdict.verified, part.swapped, "not measurably faster" in part.reason) == (True, False, True)
    assert ("forward" in vars(result.model), result.speedups) == (False, {"eager": 1})
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".py", ".md") or "prompt" in path.name]
    assert not re.search(r"0\.12345|0\.6543[12]", "".join(texts))
    assert not re.search(r"should be -?\d", (tmp_path / "prompt2").read_text())
    assert [json.loads(path.read_text())["status"] for path in sorted(tmp_path.rglob("verdict.json"))] == ["incorrect", "crashed", "verified"]  # fmt: skip


@pytest.mark.slow
def test_the_time_limit_ends_a_turn_and_a_second_call_carries_on(tmp_path, any_kernel_wins):
    model, x = nn.Linear(4, 4, bias=False).eval(), torch.randn(2, 4)
    arguments = scripted(tmp_path, ["return self.linear(x)", None])
    start, result = time.monotonic(), optimize(model, x, max_minutes=0.7, **arguments)
    assert time.monotonic() - start < 600, "it waited for the reply"
    if not (tmp_path / "waiting").exists():
        pytest.skip("the machine is too busy to reach the second turn in time")
    assert (result.parts[0].verdict.verified, load_network(*network_files(tmp_path)).finished) == (True, False)

    (tmp_path / "go").touch()
    optimize(model, x, **arguments)
    (run,) = runs_of(tmp_path)
    assert ([attempt.turn for attempt in run.attempts], load_network(*network_files(tmp_path)).finished) == ([1, 2], True)  # fmt: skip


def test_a_spent_budget_leaves_the_model_as_it_is(tmp_path):
    result = optimize(nn.GELU(), torch.randn(8), max_minutes=1e-9, workspace=tmp_path, progress=None)
    assert "left as it is: the limit of 1e-09 minutes" in str(result)
    assert "no time to compare the whole model with torch.compile" in str(result)


def test_a_missing_compiler_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    with pytest.raises(MachineError, match=r"No C\+\+ compiler"):
        optimize(nn.GELU(), torch.randn(8), workspace=tmp_path, **QUICK)


X = torch.randn(2, 4)


@pytest.mark.parametrize(
    ("make", "inputs", "options", "message"),
    [
        (lambda: nn.ReLU, X, {}, "must be a torch.nn.Module or a function"),
        (nn.ReLU, X, {"extra_examples": X}, "extra_examples must be a list"),
        (lambda: nn.Linear(4, 4), X, {"extra_examples": [X.T]}, r"fails on extra_examples\[0\]: RuntimeError"),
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
