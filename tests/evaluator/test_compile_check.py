"""Compiling for a GPU that is not there."""

import pytest
from sources import CPU, Task, native

from evaluator import UsageError
from evaluator.executors.compile_check import parse_architecture

SCALE = Task("return x * self.gain", "torch.randn(64, 64)", "self.gain = nn.Parameter(torch.ones(64))")
TRITON = """
import triton
import triton.language as tl
STEP = 1
TUNABLE = {"STEP": [1, 3]}

@triton.jit
def scale(x, gain, out, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.program_id(0) * BLOCK
    tl.store(out + row + columns, tl.load(x + row + columns) * tl.load(gain + columns))
"""
CUDA = """
    __global__ void scale(const float* x, float* out, int n) {
        __shared__ float tile[256];
        float spread[64];
        for (int i = 0; i < n; ++i) spread[i % 64] = x[i];
        tile[threadIdx.x] = spread[n % 64];
        __syncthreads();
        out[threadIdx.x] = tile[255 - threadIdx.x];
    }
    extern "C" void launch(const float* x, float* out) { scale<<<1, 256>>>(x, out, 64); }
"""


def test_each_triton_combination_gets_its_resources_or_its_error(evaluator):
    forward = "assert x.is_cuda\nscale[(64,)](x, self.gain[None, :], out := torch.empty(64, 64, device=x.device), 64 * STEP)\nreturn out"
    good, bad = evaluator.check(SCALE.problem, SCALE.candidate(forward, top=TRITON), CPU, "sm_80")
    assert (good.values, good.architecture, good.error, good.stopped) == ({"STEP": 1}, "sm_80", "", "")
    assert [(kernel.name, kernel.registers > 0, kernel.spill_bytes) for kernel in good.kernels] == [("scale", True, 0)]
    assert "power of 2" in bad.error and "tl.arange(0, BLOCK)" in bad.error


def test_cuda_is_compiled_and_not_launched(evaluator, nvcc):
    forward = "lib.launch(ptr(x), ptr(out := torch.empty_like(x)))\nreturn out * out.sum().item()"
    (report,) = evaluator.check(SCALE.problem, SCALE.candidate(forward, top=native(CUDA, "nvcc")), CPU, "9.0")
    (kernel,) = report.kernels
    assert kernel.name.startswith("scale(") and (kernel.shared_bytes, kernel.stack_bytes) == (1024, 256)
    assert (report.architecture, report.error) == ("sm_90a", "") and ".item()" in report.stopped


def test_a_python_error_is_an_error(evaluator):
    (report,) = evaluator.check(SCALE.problem, SCALE.candidate("return x * gain"), CPU)
    assert "NameError" in report.error and not report.stopped


def test_architectures_as_people_write_them():
    assert [parse_architecture(name).capability for name in ("sm_90a", "SM80", "8.6", "120")] == [90, 80, 86, 120]
    with pytest.raises(UsageError, match="like sm_80"):
        parse_architecture("hopper")


def test_only_warnings_of_lost_performance_are_passed_on(evaluator, nvcc):
    task = Task("return x + 1", "torch.rand(8)")
    code = "#warning Performance Loss: slow\n#warning untidy\n__global__ void nothing() {}"
    warnings = evaluator.performance_warnings(task.problem, task.candidate(top=native(code, "nvcc")), task.settings)
    assert warnings and all("Performance Loss: slow" in warning for warning in warnings)
