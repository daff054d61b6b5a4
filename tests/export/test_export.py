"""`export` from the command line, and the exported file as its users meet it."""

import ast
import copy
import importlib.util
import io
import runpy
import subprocess
import sys
import sysconfig
import textwrap
import venv
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from commands import QUICK, fusewright, lines
from sources import module_text, native, problem_text
from torch import nn

PROBLEM = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features, gain):
        super().__init__()
        self.linear = nn.Linear(features, features)
        self.norm = nn.BatchNorm1d(features)
        self.drop = nn.Dropout(0.5)
        self.gain = gain
        self.register_buffer("mask", torch.arange(features) % 3 > 0)

    def forward(self, x):
        y = self.drop(self.norm(self.linear(x)))
        return {"y": torch.tanh(y * self.gain).masked_fill(self.mask, 0) + x, "count": 2}


batch_size = 8


def get_inputs():
    return [torch.randn(batch_size, 16)]


def get_init_inputs():
    return [16, 2.0]
"""


def load(path):
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{abs(hash(path))}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (folder / "block.py").write_text(PROBLEM)
    assert fusewright("run", "block.py", *QUICK, cwd=folder).returncode == 0
    done = fusewright("export", "block.py", "-o", "fast.py", "--shape", "batch_size=5", "--json", *QUICK, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert [(line["status"], line["mode"], line["overrides"]) for line in lines(done)] == [
        ("verified", "eval", {}),
        ("verified", "eval", {"batch_size": 5}),
    ]
    return folder


@pytest.fixture(scope="module")
def fast(workspace):
    return load(workspace / "fast.py")


@pytest.fixture
def models(workspace, fast):
    """One that has been trained a little, and its patched copy."""
    plain = load(workspace / "block.py").Model(16, 2.0)
    plain(torch.randn(32, 16))
    return plain.eval(), fast.patch(copy.deepcopy(plain))


@pytest.fixture(autouse=True)
def warnings_not_yet_given(fast):
    for launcher in fast.LAUNCHERS.values():
        launcher._warned.clear()


def fused(model, x):
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Running the original")
        model(x)
        with torch.profiler.profile() as profiler:
            output = model(x)
    assert "aten::tanh" not in {event.name for event in profiler.events()}
    return output


def assert_falls_back(plain, patched, x, reason):
    with pytest.warns(UserWarning, match="Running the original") as caught:
        for _ in range(2):
            torch.manual_seed(0)
            got = patched(x)
    torch.manual_seed(0)
    assert [reason in str(warning.message) for warning in caught if "original" in str(warning.message)] == [True]
    torch.testing.assert_close(got, plain(x))


@pytest.mark.parametrize("batch", [8, 5])
def test_each_verified_shape_runs_a_kernel(models, batch):
    plain, patched = models
    x = torch.randn(batch, 16)
    torch.testing.assert_close(fused(patched, x), plain(x))
    assert list(patched.state_dict()) == list(plain.state_dict())


def test_an_unaligned_input_and_inference_mode(models):
    plain, patched = models
    with torch.inference_mode():
        x = torch.randn(8 * 16 + 1)[1:].view(8, 16)
        got = fused(patched, x)
    torch.testing.assert_close(got, plain(x.clone()))


def test_it_follows_new_weights(models):
    plain, patched = models
    x = torch.randn(8, 16)
    changes = [
        lambda model: model.load_state_dict({name: value + 1 if "norm" in name else value for name, value in model.state_dict().items()}),
        lambda model: setattr(model.linear, "weight", nn.Parameter(torch.eye(16))),
        lambda model: model.norm.running_var.mul_(3),
        lambda model: model.linear.weight.data.mul_(2),
    ]  # fmt: skip
    for change in changes:
        for model in models:
            change(model)
        torch.testing.assert_close(fused(patched, x), plain(x))


def test_training_takes_the_original_path_and_inference_follows_it(models):
    x = torch.randn(8, 16)
    fused(models[1], x)
    for model in models:
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.train()(x)["y"].square().sum().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad  # which leaves no trace in `_version`
    assert "eval mode" in str(caught[0].message)
    torch.testing.assert_close(fused(models[1].eval(), x), models[0].eval()(x))


@pytest.mark.parametrize(
    ("change", "x", "reason"),
    [
        (lambda model: None, torch.randn(7, 16), "shapes"),
        (lambda model: None, torch.randn(16, 8).T, "layouts"),
        (lambda model: model.double(), torch.randn(8, 16).double(), "types"),
        (lambda model: model.norm.train(), torch.randn(8, 16), "does not compute"),
        (lambda model: setattr(model, "gain", 3.0), torch.randn(8, 16), "settings"),
        (lambda model: setattr(model, "drop", nn.ReLU()), torch.randn(8, 16), "does not compute"),
        (lambda model: model.mask.logical_not_(), torch.randn(8, 16), "other values of mask"),
        (
            lambda model: model.norm.register_forward_hook(lambda *given: given[2] * 2),
            torch.randn(8, 16),
            "does not compute",
        ),
    ],
)
def test_outside_what_was_verified_it_falls_back_and_warns_once(models, change, x, reason):
    with torch.no_grad():
        models[1](torch.randn(8, 16))
        for model in models:
            change(model)
        assert_falls_back(*models, x, reason)


def test_gradients_autocast_and_precision(models):
    x = torch.randn(8, 16)
    assert_falls_back(*models, x, "gradients")
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert_falls_back(*models, x, "autocast")
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        try:
            assert_falls_back(*models, x, "TF32 off for matmul")
        finally:
            torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_another_architecture(models, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "Z14")
    with torch.no_grad():
        assert_falls_back(*models, torch.randn(8, 16), "this is Z14")
    torch.compiler.reset()


@pytest.mark.parametrize(
    "edit",
    [("torch.tanh(", "torch.sin("), (".masked_fill(self.mask, 0)", ""), ("self.linear(x)", "self.linear(x.relu())")],
)
def test_a_module_with_the_same_layers_and_another_forward(fast, edit):
    exec(PROBLEM.replace(*edit), scope := {})
    plain = scope["Model"](16, 2.0).eval()
    with torch.no_grad():
        assert_falls_back(plain, fast.patch(copy.deepcopy(plain)), torch.randn(8, 16), "does not compute")


def test_it_finds_the_module_inside_a_larger_one(models, fast):
    plain = models[0]
    outer, x = fast.patch(nn.Sequential(nn.ReLU(), copy.deepcopy(plain))), torch.randn(8, 16)
    torch.testing.assert_close(fused(outer, x), plain(x.relu()))
    torch.testing.assert_close(fused(outer[1], x), plain(x))


def test_copies_use_their_own_weights(models):
    x = torch.randn(8, 16)
    for model in (copies := [copy.deepcopy(model) for model in models]):
        nn.init.ones_(model.linear.bias)
    torch.testing.assert_close(fused(copies[1], x), copies[0](x))


def test_a_saved_model_loads_without_the_file(workspace, fast):
    model, file, x = fast.patch(load(workspace / "block.py").Model(16, 2.0)).eval(), io.BytesIO(), torch.randn(8, 16)
    torch.save(model, file)
    assert b"fast_" not in file.getvalue()
    with torch.no_grad():
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))


def test_under_torch_compile(models):
    plain, patched = models
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    with torch.no_grad():
        for batch in (8, 5):
            x = torch.randn(batch, 16)
            torch.testing.assert_close(compiled(x), plain(x))
        assert all(".run" in code and "tanh" not in code for code in graphs)
        assert_falls_back(plain, compiled, torch.randn(7, 16), "shapes")
        for model in models:  # compiled code does not see this change, but the operator does
            model.mask.logical_not_()
        assert_falls_back(plain, compiled, torch.randn(8, 16), "mask")
    assert_falls_back(plain.train(), compiled.train(), torch.randn(8, 16), "does not compute")


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_gives_a_program_without_the_kernels(models, fast, strict):
    plain, patched = models
    x = torch.randn(8, 16)
    for each in fast._PATCHES:
        each.warned_when_compiled.clear()
    with torch.no_grad(), pytest.warns(fast.FallbackWarning, match="torch.export"):
        program = torch.export.export(patched, (x,), strict=strict)
    assert "fused" not in str(program.graph)
    torch.testing.assert_close(program.module()(x), plain(x))


def test_the_joined_modules_define_no_name_twice(workspace):
    body = ast.parse((workspace / "fast.py").read_text()).body
    names = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(each.targets[0]) for each in body if isinstance(each, ast.Assign)]
    assert [name for name, count in Counter(names).items() if count > 1] == ["patch"]  # which the file wraps


def test_loaded_by_its_path_it_still_compiles(workspace, models):
    patched, x = runpy.run_path(workspace / "fast.py")["patch"](copy.deepcopy(models[0])), torch.randn(8, 16)
    torch.testing.assert_close(fused(torch.compile(patched, fullgraph=True, backend="aot_eager"), x), models[0](x))


def test_it_runs_where_only_torch_is_installed(workspace, tmp_path):
    venv.create(tmp_path / "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    for name in ("torch", "torchgen", "functorch", "typing_extensions", "sympy", "mpmath", "filelock", "networkx"):
        origin = Path(importlib.util.find_spec(name).origin)
        source = origin.parent if origin.stem == "__init__" else origin
        (packages / source.name).symlink_to(source)
    script = """
        import copy, importlib.util, warnings, torch, block, fast
        assert not any(map(importlib.util.find_spec, ["agent", "evaluator", "pydantic"]))
        plain = block.Model(16, 2.0).eval()
        patched = fast.patch(copy.deepcopy(plain))
        for batch, training in [(8, False), (3, False), (8, True)]:
            x, outputs = torch.randn(batch, 16), []
            with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(training):
                for model in (plain, patched):
                    torch.manual_seed(0)
                    outputs.append(model.train(training)(x))
            torch.testing.assert_close(*outputs)
            print(sum(warning.category is fast.FallbackWarning for warning in caught))
    """
    command = [tmp_path / "env/bin/python", "-E", "-B", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=workspace, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "1", "1"], done.stderr


def test_a_models_kernel_with_other_names_and_awkward_text(tmp_path):
    layers = "self.scale = nn.Parameter(torch.randn(16))"
    (tmp_path / "scale.py").write_text(problem_text(layers, "return x * self.scale", "torch.randn(4, 16)"))
    code = (
        'extern "C" void scale(float* x, float* s, float* y) { for (int i = 0; i < 64; i++) y[i] = x[i] * s[i % 16]; }'
    )
    forward = "y = torch.empty_like(x)\nlib.scale(ptr(x), ptr(self.factor), ptr(y))\nreturn y"
    top = native(code) + "NOTE = '''\\N{DEGREE SIGN} {braces} é'''\n"
    kernel = module_text("ModelNew", layers.replace("scale", "factor"), forward, "x", top)
    (tmp_path / "kernel.py").write_text(kernel, encoding="utf-8")
    author = ["--author", "'''\nraise SystemExit"]
    assert fusewright("submit", "scale.py", "kernel.py", *author, *QUICK, cwd=tmp_path).returncode == 0
    done = fusewright("export", "scale.py", "-o", "out/fast.py", *QUICK, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (exported,) = load(tmp_path / "out/fast.py").KERNELS
    assert (exported.source, exported.renamed) == (kernel, {"scale": "factor"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax", "-o", "out.py"], "No stored solution"),
        (["block.py", "-o", "block.py"], "would overwrite"),
        (["block.py", "-o", "out.py", "--shape", "batch_size=4,batch=4"], "--shape batch: the problem has no"),
        (["block.py", "-o", "out.py", "--shape", "4"], "NAME=VALUE"),
        (["changed/block.py", "-o", "out.py"], "has changed since"),
    ],
)
def test_bad_input_names_its_cause(workspace, arguments, message):
    (workspace / "changed").mkdir(exist_ok=True)
    (workspace / "changed/block.py").write_text(PROBLEM.replace("tanh", "sin"))
    done = fusewright("export", *arguments, *QUICK, cwd=workspace)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert (workspace / "block.py").read_text() == PROBLEM
    assert not (workspace / "out.py").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("stream", ["stream", "0"])
def test_in_a_cuda_graph(tmp_path, monkeypatch, stream):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "twice.py").write_text(problem_text("", "return x * 2", "torch.randn(256, 256)"))
    code = f"""
        __global__ void twice(float* x, float* y) {{ int i = blockIdx.x * 256 + threadIdx.x; y[i] = 2 * x[i]; }}
        extern "C" void launch(float* x, float* y, cudaStream_t stream) {{ twice<<<256, 256, 0, {stream}>>>(x, y); }}
    """
    forward = "y = torch.empty_like(x)\nlib.launch(ptr(x), ptr(y), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))\nreturn y"
    (tmp_path / "kernel.py").write_text(module_text("ModelNew", "", forward, "x", native(code, "nvcc")))
    assert fusewright("submit", "twice.py", "kernel.py", "--baselines", "eager", cwd=tmp_path).returncode == 0
    done = fusewright("export", "twice.py", "-o", "fast.py", "--baselines", "eager", "--json", cwd=tmp_path)
    assert [line["cuda_graph"] for line in lines(done)] == [stream == "stream"], done.stderr

    fast = load(tmp_path / "fast.py")
    model, x = fast.patch(load(tmp_path / "twice.py").Model()).eval(), torch.zeros(256, 256, device="cuda")
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, 2 * x)
        assert any(warning.category is fast.FallbackWarning for warning in caught) == (stream == "0")
        compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            torch.testing.assert_close(compiled(x.normal_()), 2 * x)
