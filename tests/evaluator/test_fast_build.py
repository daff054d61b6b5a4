"""The fast build of `load_inline`: that it is used, and that it means what the stock build means."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from sources import GPU, Task
from torch.utils import cpp_extension

from evaluator import Evaluator
from evaluator.build.cache import Build, entries
from evaluator.build.fast import hook
from evaluator.build.fast.flags import known_form, likely_flags
from evaluator.build.fast.headers import shared_headers
from evaluator.build.fast.slimming import INCLUDE, can_slim, slim_headers
from evaluator.process.access import environment

RELU = Task("return torch.relu(x)", "torch.randn(8, 33)")
TORCH_INCLUDE = Path(cpp_extension.include_paths()[0])
RIGHT = "torch::Tensor f(torch::Tensor x) { return torch::clamp_min(x, 0); }"


def inline(code, more='functions=["f"]'):
    return (
        f'from torch.utils.cpp_extension import load_inline\nmodule = load_inline("one", r"""\n{code}\n""", {more})\n'
    )


def judge(evaluator, top, forward="return module.f(x)", task=RELU, stock=False):
    """The verdict, and which build made the library."""
    source = task.candidate(forward, top=top)
    verdict = evaluator.evaluate(task.problem, source, task.settings, stock_build=stock)
    folder = Build(source, evaluator.machine(task.settings.device), stock).folder
    return verdict, [outcome.read_text() for outcome in folder.rglob("*.outcome")]


@pytest.fixture
def headers(evaluator):
    with shared_headers("", evaluator.machine("cpu"), evaluator.run_job) as folder:
        yield folder


# Each line is one that less of torch's headers could change without an error.
SUBTLE = """
#include <vector>
std::string describe(const torch::Tensor& x) {
    return c10::str(x, x.requires_grad(), x.is_leaf(), x.is_inference(), x._version(), x.strides());
}
std::vector<std::string> f(torch::Tensor x, std::optional<double> scale, at::IntArrayRef shape, at::ScalarType type) {
    TORCH_CHECK_VALUE(scale, "no scale");
    std::vector<std::string> found = {c10::str(abs(-1.5f), " ", sizeof(exp(1.f)), " ", sizeof(pow(1.f, 2.f)))};
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "f", [&] { found.push_back(c10::str(sizeof(scalar_t))); });
    auto wanted = torch::dtype(type).requires_grad(true);
    for (auto made : {torch::ones(shape, wanted), torch::zeros_like(x), torch::tensor({1, 2}), at::tensor({1, 2}),
                      torch::from_blob(x.data_ptr(), {2}), torch::arange(3), 2 / x - *scale, max(x, x * x),
                      x.index({torch::indexing::Slice(1)}), torch::cat({x, x}), std::get<1>(torch::sort(x))}) {
        found.push_back(describe(made));
    }
    found.push_back(c10::str(at::get_num_threads()));
    return found;
}
"""


def test_both_builds_give_the_same_answers_and_errors(headers, tmp_path, monkeypatch):
    def answers(name):
        (tmp_path / name).mkdir()
        module = cpp_extension.load_inline(name, SUBTLE, functions="f", build_directory=str(tmp_path / name))
        x = torch.tensor([3.0, 0.5, 2.0])
        with pytest.raises(ValueError, match="no scale"):
            module.f(x, None, [2], torch.float64)
        with pytest.raises(TypeError) as mismatch:
            module.f("x")
        return module.f(x, 0.5, [2], torch.float64), str(mismatch.value)

    monkeypatch.setenv("PATH", environment()["PATH"])
    monkeypatch.setattr(cpp_extension, "_run_ninja_build", cpp_extension._run_ninja_build)  # undoes the hook
    stock = answers("stock")
    hook.install(headers)
    assert answers("fast") == stock
    assert [outcome.read_text() for outcome in tmp_path.rglob("*.outcome")] == ["fast"]
    assert "precompiled.h" in (tmp_path / "fast/fast.log").read_text()


@pytest.mark.parametrize("header", ["torch/types.h", "torch/extension.h"])
def test_slim_headers_bring_no_more_than_the_stock_ones_and_the_same_arithmetic(header, tmp_path):
    def macros(*first):
        folders = [*first, *cpp_extension.include_paths(), sysconfig.get_path("include")]
        command = ["c++", "-std=c++20", "-xc++", "-E", "-dM", *(f"-isystem{folder}" for folder in folders), "-"]
        output = subprocess.check_output(command, input=f"#include <{header}>", text=True)
        return {line.split()[1] for line in output.splitlines()}

    hook._write(tmp_path, slim_headers("", TORCH_INCLUDE))
    stock, slim = macros(), macros(tmp_path, INCLUDE)
    assert slim - stock == {"AT_PER_OPERATOR_HEADERS", "FUSEWRIGHT_SLIM_CORE_H"}
    assert not {"_GLIBCXX_MATH_H", "_GLIBCXX_STDLIB_H"} & (stock - slim)  # these overload `abs` and `exp` for float


def test_a_candidate_is_built_fast_and_cannot_change_the_shared_headers(evaluator, headers):
    tampering = f"""
import os, pathlib
shared = pathlib.Path({str(headers)!r})
assert (shared / "precompiled.h").read_text()
for change in (lambda: (shared / "precompiled.h").write_text(""), (shared / "runtime.o").unlink, (shared / "new").touch):
    try:
        change()
    except PermissionError:
        continue
    raise SystemExit("changed")
"""
    confined = "landlock" in evaluator.machine("cpu").isolation.means
    verdict, builds = judge(evaluator, inline(RIGHT) + tampering * confined)
    assert (verdict.status, verdict.fast_build, builds) == ("verified", True, ["fast"]), verdict.reason


def without_torch(body, before=""):
    """Plain C, whose stock build is quick too."""
    code = f'{before}\nextern "C" void f(float* x, float* y) {{ for (int i = 0; i < 8 * 33; ++i) y[i] = {body}; }}'
    top = inline(code, "no_implicit_headers=True, is_python_module=False") + "import ctypes\nf = ctypes.CDLL(module).f"
    return top, "y = torch.empty_like(x)\nf(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()))\nreturn y"


def test_when_the_fast_build_fails_the_stock_build_decides(evaluator):
    only_in_stock = "#include <ATen/ATen.h>\nauto type = c10::TensorType::get();"
    verdict, builds = judge(evaluator, *without_torch("x[i] > 0 ? x[i] : 0", only_in_stock))
    assert (verdict.status, builds) == ("verified", ["stock"]), verdict.reason


def test_a_compile_error_reads_the_same_from_both_builds(evaluator):
    (fast, _), (stock, _) = (judge(evaluator, *without_torch("nothing"), stock=stock) for stock in (False, True))
    assert (fast.status, fast.reason) == ("compile_error", stock.reason)
    assert "nothing" in fast.reason


def test_a_test_for_one_of_torchs_macros_gets_the_stock_build(evaluator):
    verdict, builds = judge(evaluator, *without_torch("x[i] > 0 ? x[i] : 0", "#ifdef TORCH_LIBRARY\n#endif"))
    assert (verdict.status, builds) == ("verified", ["stock"]), verdict.reason


def test_the_stock_build_can_be_asked_for(evaluator):
    verdict, builds = judge(evaluator, *without_torch("x[i] > 0 ? x[i] : 0"), stock=True)
    assert (verdict.status, verdict.fast_build, builds) == ("verified", False, []), verdict.reason


def test_without_shared_headers_the_stock_build_is_used_and_the_user_is_told(tmp_path, monkeypatch, caplog):
    compiler = tmp_path / "bin/c++"
    compiler.parent.mkdir()
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *headers/*) echo no room; exit 1;; esac\nexec {shutil.which("c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    top, forward = without_torch("x[i] > 0 ? x[i] : 0")
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    with Evaluator() as evaluator:
        verdict = RELU.judge(evaluator, forward, top=top)
    assert (verdict.status, verdict.fast_build) == ("verified", False), verdict.reason
    assert "stock build" in caplog.text and "no room" in caplog.text
    assert not any(entry.cached for entry in entries("headers"))  # so the next run tries again


@pytest.mark.parametrize(
    ("source", "slim"),
    [
        ("#include <ATen/cuda/CUDAContext.h>\nusing namespace torch::indexing;", True),
        ('#include "cuda_fp16.h"\n#define CHECK_CUDA(x) TORCH_CHECK(x.is_cuda(), #x)', True),
        ("#ifndef BLOCK\n#define BLOCK 256\n#endif", True),
        ("#if __CUDA_ARCH__ >= 800 && \\\n defined(DOUBTFUL)\n#endif", False),
        ("using namespace at;", False),
        ("namespace t = torch;", False),
        ("#define SPACE torch", False),
        ("#define CALL(name) at::name##_out", False),
        ("auto y = torch::nn::functional::relu(x);", False),
        ("#include <torch/script.h>", False),
        ('#include "mine.h"', False),
    ],
)
def test_only_a_source_that_names_all_it_uses_is_slimmed(source, slim):
    assert can_slim(source, {"DOUBTFUL"}) == slim


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ('f(extra_cflags=["-fopenmp", "-O3 -march=native", "-Wall", ""])', ["-O3", "-march=native", "-fopenmp"]),
        ('FLAGS = ["-O2"]\nf(extra_cflags=FLAGS, extra_cuda_cflags=["-G"])', ["-O2"]),
        ('f(extra_cflags=["-O3", "-fplugin=mine.so"])', []),
        ('f(extra_cflags=["-O3;true"])', []),
        ('f(extra_cflags=["-O3", "-Wp,-DNAME"])', []),
        ("f(extra_cflags=unknown)", []),
        ("f(extra_cflags=[1, None])", []),
        ("f(", []),
    ],
)
def test_only_known_flags_reach_the_shared_headers(source, flags):
    assert likely_flags(source) == flags


def test_flags_whose_order_matters_have_no_known_form():
    assert known_form(["-O3", "-O0"]) is None
    assert known_form(["-O3", "-O3"]) == ["-O3"]


KERNEL = """
__global__ void relu(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = (x[i] + abs(x[i])) / 2;
}
torch::Tensor f(torch::Tensor x) {
    auto y = torch::empty_like(x);
    relu<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}
"""


@pytest.mark.gpu
def test_a_cuda_candidate_is_built_fast(evaluator):
    top = inline("torch::Tensor f(torch::Tensor x);", f'cuda_sources={KERNEL!r}, functions=["f"]')
    verdict, builds = judge(evaluator, top, task=Task(RELU.forward, "torch.randn(8, 33)", settings=GPU))
    assert (verdict.status, verdict.fast_build, builds) == ("verified", True, ["fast"]), verdict.reason
