"""Stored solutions with a backward pass, through torch.compile's backend and through `optimize`."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from commands import fusewright, lines
from sources import module_text, problem_text
from torch import nn

from agent import optimize
from agent.graph.blocks import load_source
from agent.model.backend import backend, replacements
from agent.model.checking import truth_of
from agent.model.subject import Subject
from agent.model.timings import Variant

TOP = 'rows = 2048\nAXES = {"rows": (1, 2048)}\n'
LAYERS = "self.first, self.second = nn.Linear(8, 512, bias=False), nn.Linear(512, 8, bias=False)"
# Folding two matrices into one beats any compiler, on any machine.
FOLDED = "return x @ (self.second.weight @ self.first.weight).T"
DISTRIBUTED = """
import copy, sys, torch
from torch import distributed, nn
from agent.model.backend import backend, replacements

rank, workspace, meeting = int(sys.argv[1]), sys.argv[2], sys.argv[3]
distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
torch.manual_seed(0)

class Model(nn.Sequential):
    def forward(self, x):
        return self[3](self[2](self[1](self[0](x))).tanh())

# The last layer fills a bucket, so the graph is split before it.
model = Model(nn.Linear(8, 8), nn.Linear(8, 512, bias=False), nn.Linear(512, 8, bias=False), nn.Linear(8, 40000))
plain, batches = copy.deepcopy(model), torch.randn(2, 32, 8)
wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
fast = torch.compile(wrapped, backend=backend, options={"workspace": workspace})
for _ in range(2):
    fast(batches[rank]).square().mean().backward()
    plain(batches).square().mean().backward()
torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))
assert [each.replaced for each in replacements()] == [True], replacements()
distributed.destroy_process_group()
"""


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 512, bias=False), nn.Linear(512, 8, bias=False), nn.Dropout(0.1), nn.Tanh())


def gradients(model, x, function=None):
    torch.manual_seed(1)
    return torch.autograd.grad((function or model)(x).square().mean(), [x, *model.parameters()])


def passes_in(call):
    with torch.profiler.profile() as profiler:
        call()
    return {event.name.partition("::")[2] for event in profiler.events()} & {"fixed_forward", "fixed_backward", "run"}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    problem = problem_text(LAYERS, "return self.second(self.first(x))", "torch.randn(rows, 8)", top=TOP)
    (folder / "low_rank.py").write_text(problem)
    (folder / "kernel.py").write_text(module_text("ModelNew", LAYERS, FOLDED, "x"))
    done = fusewright("submit", "low_rank.py", "kernel.py", "--device", "cpu", "--backward", "--json", cwd=folder)
    assert [line["status"] for line in lines(done) if "status" in line] == ["verified"], done.stdout + done.stderr
    return folder


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.slow
def test_the_backend_trains_with_it_and_infers_without_it(workspace):
    model, x = network(), torch.randn(3, 5, 8, requires_grad=True)
    options = {"workspace": workspace, "fallback_random": True}
    compiled = torch.compile(model, backend=backend, options=options)
    torch.testing.assert_close(gradients(model, x, compiled), gradients(model, x))
    assert passes_in(lambda: gradients(model, x, compiled)) == {"fixed_forward", "fixed_backward"}
    with torch.no_grad():
        compiled(x)
    assert [(each.kernel, each.replaced) for each in replacements()] == [("low_rank", True)]


@pytest.mark.slow
def test_distributed_data_parallel(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [[sys.executable, "-c", DISTRIBUTED, rank, workspace, tmp_path / "meeting"] for rank in "01"]
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors


@pytest.mark.slow
def test_optimize_times_and_checks_a_training_step(workspace, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other would swamp the gain
    model, x = network(), torch.randn(2048, 8, requires_grad=True)
    result = optimize(model, x, backward=True, workspace=workspace, baselines="eager", progress=None)
    assert [part.problem for part in result.parts if part.swapped] == ["low_rank"], result
    assert "forward and backward" in repr(result) and result.speedups["eager"] > 1
    assert x.grad is None and all(weight.grad is None for weight in model.parameters())
    result.save(tmp_path / "fast.py")
    for fast in (result.model, load_source((tmp_path / "fast.py").read_text()).patch(copy.deepcopy(model))):
        torch.testing.assert_close(gradients(fast, x), gradients(model, x))
        assert passes_in(lambda: gradients(fast, x)) == {"fixed_forward", "fixed_backward"}  # noqa: B023


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_step_is_checked_by_its_gradients(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Tanh()).to(dtype)
    subject = Subject(model, torch.randn(64, 8, dtype=dtype), backward=True)
    with subject.at_work():
        truth, variant = truth_of(subject), Variant(subject.copy())
        assert truth.objection(variant) == ""
        variant.model[1].weight.register_hook(lambda gradient: 1.1 * gradient)
        assert "the gradient of 1.weight has" in truth.objection(variant)
