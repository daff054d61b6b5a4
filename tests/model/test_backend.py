"""torch.compile(model, backend="fusewright"), with a solution that a user has submitted."""

import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from commands import fusewright, lines
from sources import module_text, problem_text
from torch import nn

from agent.export.runtime.kernels import FallbackWarning
from agent.model.backend import backend, replacements

TOP = 'rows = 2048\nAXES = {"rows": (1, 2048)}\n'
LAYERS = "self.first, self.second = nn.Linear(8, 512, bias=False), nn.Linear(512, 8, bias=False)"
# Folding two matrices into one beats any compiler, on any machine.
KERNEL = """
    x = x.contiguous()
    folded, y = self.second.weight @ self.first.weight, torch.empty_like(x)
    if os.environ.get("BREAK_THE_KERNEL"):
        folded *= 2
    lib.product(ptr(x), ptr(folded), ptr(y), len(x))
    return y
"""
BUILD = '''
import ctypes, os, subprocess, tempfile
with tempfile.TemporaryDirectory() as folder:
    code = """extern "C" void product(float* x, float* w, float* y, int rows) {
        for (int i = 0; i < 8 * rows; i++) { y[i] = 0; for (int k = 0; k < 8; k++) y[i] += x[i / 8 * 8 + k] * w[i % 8 * 8 + k]; }
    }"""
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", f"{folder}/k.so"], input=code.encode(), check=True)
    lib = ctypes.CDLL(f"{folder}/k.so")
ptr = lambda tensor: ctypes.c_void_p(tensor.data_ptr())
'''


class Network(nn.Module):
    """It has the problem inside, under other names and on three dimensions."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(512, 8) / 3), nn.Conv1d(512, 8, 1, bias=False)

    def forward(self, x):
        return self.down(F.linear(x, self.up).mT).mT


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    (folder / "low_rank.py").write_text(
        problem_text(LAYERS, "return self.second(self.first(x))", "torch.randn(rows, 8)", top=TOP)
    )
    (folder / "kernel.py").write_text(module_text("ModelNew", LAYERS, KERNEL, "x", BUILD))
    done = fusewright("submit", "low_rank.py", "kernel.py", "--device", "cpu", "--mode", "eval", "--json", cwd=folder)
    assert [line["status"] for line in lines(done) if "status" in line] == ["verified"], done.stdout + done.stderr
    return folder


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


def uses_the_kernel(compiled, model, x):
    compiled(x)
    with torch.profiler.profile() as profiler:
        output = compiled(x)
    torch.testing.assert_close(output, model(x), atol=1e-4, rtol=1e-4)
    return any(event.name.endswith("::run") for event in profiler.events())


@pytest.mark.slow
def test_by_name_over_sizes_and_changes_of_weights(workspace):
    model = Network().eval()
    compiled = torch.compile(model, backend="fusewright", dynamic=True, options={"workspace": workspace})
    assert uses_the_kernel(compiled, model, torch.randn(3, 5, 8))
    model.up.data.mul_(2)
    assert uses_the_kernel(compiled, model, torch.randn(7, 11, 8))
    assert [(each.kernel, each.replaced) for each in replacements()] == [("low_rank", True)]
    with pytest.warns(FallbackWarning, match=r"\(low_rank\) on float32\[50, 50, 8\].*rows 1\.\.2048") as caught:
        assert not uses_the_kernel(compiled, model, torch.randn(50, 50, 8))
    assert sum(each.category is FallbackWarning for each in caught) == 1


def test_a_workspace_is_read_only_if_it_is_named(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    model = Network().eval()
    assert not uses_the_kernel(torch.compile(model, backend=backend), model, torch.randn(3, 5, 8))
    assert replacements() == []
    with pytest.raises(Exception, match="missing is not a folder"):
        torch.compile(model, backend=backend, options={"workspace": "missing"})(torch.randn(3, 5, 8))


def test_a_kernel_that_is_wrong_on_this_machine_is_left_out(workspace, monkeypatch):
    monkeypatch.setenv("BREAK_THE_KERNEL", "1")
    monkeypatch.setattr("agent.export.runtime.launchers.LAUNCHERS", {})
    model = Network().eval()
    with pytest.warns(FallbackWarning, match="low_rank.*first use"):
        compiled = torch.compile(model, backend=backend, options={"workspace": workspace})
        assert not uses_the_kernel(compiled, model, torch.randn(3, 5, 8))


def test_an_edited_kernel_is_left_out(workspace, tmp_path, caplog):
    shutil.copytree(workspace / "solutions", tmp_path / "solutions")
    (kernel,) = tmp_path.rglob("kernel.py")
    kernel.write_text(kernel.read_text().replace("+=", "-="))
    model = Network().eval()
    assert not uses_the_kernel(
        torch.compile(model, backend=backend, options={"workspace": tmp_path}), model, torch.randn(3, 5, 8)
    )
    assert "has changed since it was verified" in caplog.text


def test_gradients_are_inductors(workspace):
    model, x = Network(), torch.randn(3, 5, 8)
    with torch.enable_grad():
        outputs = [
            each(x).sum() for each in (model, torch.compile(model, backend=backend, options={"workspace": workspace}))
        ]
        torch.testing.assert_close(*(torch.autograd.grad(output, model.up) for output in outputs), atol=1e-4, rtol=1e-4)
    assert ["gradients" in each.reason for each in replacements()] == [True]


@pytest.mark.gpu
def test_a_bundled_block_with_batch_norm_runs_in_a_cuda_graph():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the bundled kernels are for Hopper")
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    model = model.to("cuda", torch.bfloat16, memory_format=torch.channels_last).eval()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # warm-up, recording and replays
            x = torch.randn(5, 3, 70, 90).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
            model[1].running_mean.data.normal_()
            torch.testing.assert_close(compiled(x), model(x), rtol=0.03, atol=0.03)
    assert [each.kernel for each in replacements() if each.replaced] == ["resnet_stem"]
