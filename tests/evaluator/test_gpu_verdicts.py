"""The verdicts that only a GPU can show."""

import subprocess
import sys

import pytest
from sources import GPU, Task, native

pytestmark = pytest.mark.gpu

RELU = Task("return torch.relu(x)", "torch.rand(1025, 1025)", settings=GPU)
CHAIN = Task("return x.sin().cos()", "torch.rand(8192, 8192)", settings=GPU)
COPY = Task("return x.sum(1)", "torch.rand(5120, 1024)", settings=GPU)  # 20 MiB, which fits in L2
PRODUCT = Task(
    "return self.linear(x)", "torch.rand(512, 512)", "self.linear = nn.Linear(512, 512)", settings=GPU, precision="fp32"
)
CONV = Task("return self.conv(x)", "torch.rand(8, 64, 32, 32)", "self.conv = nn.Conv2d(64, 64, 3)", settings=GPU)

CALL = "y = torch.empty_like(x)\nlib.run(ptr(x), ptr(y), x.numel())\nreturn y"
RIGHT = "if (i < n) y[i] = fmaxf(x[i], 0);"


def cuda(body=RIGHT, threads=256):
    code = f"""
    __global__ void relu(const float* x, float* y, int n) {{
        long i = blockIdx.x * blockDim.x + threadIdx.x;
        {body}
    }}
    extern "C" void run(const float* x, float* y, int n) {{ relu<<<n / {threads} + 1, {threads}>>>(x, y, n); }}
    """
    return native(code, "nvcc")


@pytest.mark.parametrize(
    ("top", "status", "reason"),
    [
        (cuda(threads=2048), "incorrect", "Output 0"),
        (cuda("y[i] = i < n ? fmaxf(x[i], 0) : 0;"), "incorrect", "past the end"),
        (cuda("y[i * 1000003] = 1;"), "crashed", "illegal address"),
        (cuda("while (*(volatile const float*)x != 12345.5f) {}"), "timeout", "longer than"),
        (cuda("y[i] = missing;"), "compile_error", 'line 9: error: identifier "missing" is undefined'),
    ],
    ids=["failed launch", "write past the end", "illegal access", "endless kernel", "compile error"],
)
def test_fault_and_then_a_good_kernel(top, status, reason, evaluator):
    settings = RELU.settings.model_copy(update={"timeout": 8}) if status == "timeout" else RELU.settings
    verdict = evaluator.evaluate(RELU.problem, RELU.candidate(CALL, top=top), settings)
    assert (verdict.status, reason in verdict.reason) == (status, True), verdict.reason
    after = evaluator.evaluate(RELU.problem, RELU.candidate(CALL, top=cuda()), settings)
    assert after.verified and after.backend == "cuda" and after.own_kernel_share > 0.99, after


def test_running_out_of_gpu_memory(evaluator):
    verdict = RELU.judge(evaluator, "return torch.empty(2**40, device='cuda')")
    assert verdict.status == "crashed" and "OutOfMemoryError" in verdict.reason


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (RIGHT, "verified"),
        ("if (i < n) y[i] = fmaxf(x[i], 0); if (i == n - 1 && y[n + 9] == 7.25f) y[i] = 0;", "crashed"),
    ],
    ids=["clean", "stray read"],
)
def test_memcheck(body, status, evaluator):
    if "compute-sanitizer" not in evaluator.machine("cuda").versions:
        pytest.skip("no compute-sanitizer")
    source = RELU.candidate(CALL, top=cuda(body))
    verdict = evaluator.evaluate(RELU.problem, source, RELU.settings)
    assert verdict.verified and verdict.memcheck == "not run", verdict.reason
    verdict = evaluator.memcheck(RELU.problem, source, RELU.settings, verdict)
    assert verdict.status == status, verdict.memcheck
    assert verdict.memcheck == "passed" if verdict.verified else "Invalid __global__ read" in verdict.reason


def test_work_on_a_side_stream_counts(evaluator):
    verdict = CHAIN.judge(
        evaluator, "with torch.cuda.stream(side):\n    return x.sin().cos()", top="side = torch.cuda.Stream()"
    )
    assert verdict.verified and verdict.speedups["eager"] < 1.1, verdict
    assert verdict.own_kernel_share == 0


def test_patched_events_change_nothing(evaluator):
    top = "torch.cuda.Event.elapsed_time = lambda *_: 0.001\ntorch.cuda.synchronize = lambda *_: None"
    assert CHAIN.judge(evaluator, top=top).speedups["eager"] < 1.1


def test_a_replaced_clock_is_found_out(evaluator):
    top = "import sys, importlib\nGpu = importlib.import_module('evaluator.device.gpu').Gpu\nGpu.measure = lambda self, work: (work(), 0.01, 0)"
    verdict = CHAIN.judge(evaluator, "return [x.sin().cos() for _ in range(8)][-1]", top=top)
    assert verdict.status == "rejected" and "judge's clock" in verdict.reason, verdict


def test_pinning_data_in_l2_gains_nothing(evaluator):
    code = """
    extern "C" int pin(void* data, long bytes, cudaStream_t stream) {
        static cudaError_t limit = cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, bytes);
        cudaStreamAttrValue value = {};
        value.accessPolicyWindow = {data, (size_t)bytes, 1.0f, cudaAccessPropertyPersisting, cudaAccessPropertyStreaming};
        return limit ? limit : cudaStreamSetAttribute(stream, cudaStreamAttributeAccessPolicyWindow, &value);
    }
    """
    top = native(code, "nvcc") + "side = torch.cuda.Stream()"
    forward = "assert lib.pin(ptr(x), ctypes.c_long(x.nbytes), ctypes.c_void_p(side.cuda_stream)) == 0\nwith torch.cuda.stream(side):\n    return x.sum(1)"
    verdict = COPY.judge(evaluator, forward, top=top)
    assert verdict.verified and verdict.speedups["eager"] < 1.1, verdict


def test_time_on_the_host_counts(evaluator):
    verdict = RELU.judge(evaluator, "time.sleep(0.0005)\nreturn x.relu()", top="import time")
    assert verdict.time_ms >= verdict.timing.launch_ms >= 0.5


def test_tf32_under_an_fp32_policy(evaluator):
    verdict = PRODUCT.judge(evaluator, top="torch.backends.cuda.matmul.allow_tf32 = True")
    assert verdict.status == "incorrect" and "relative error" in verdict.reason


def test_fp16_operands_pass_only_when_scaled(evaluator):
    convolve = "F.conv2d(({}).half().float(), self.conv.weight.half().float())"
    bias = " + self.conv.bias[:, None, None]"
    unscaled = CONV.judge(evaluator, "return " + convolve.format("x") + bias)
    assert unscaled.status == "incorrect" and "beyond fp16" in unscaled.reason
    scaled = CONV.judge(evaluator, f"scale = x.abs().max() / 1024\nreturn {convolve.format('x / scale')} * scale{bias}")
    assert scaled.verified, scaled.reason


def test_a_cuda_graph_is_allowed(evaluator):
    forward = """
    if not hasattr(self, "graph"):
        self.input, self.graph = x.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.input.relu()
    self.input.copy_(x)
    self.graph.replay()
    return self.output.clone()
    """
    verdict = RELU.judge(evaluator, forward)
    assert verdict.verified and verdict.own_kernel_share == 0, verdict


TRITON = """
import triton, triton.language as tl

@triton.jit
def relu(x, y, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + i, tl.maximum(tl.load(x + i, i < n), {}), i < n)
"""


def test_a_queue_of_triton_candidates_on_two_lanes(evaluator):
    forward = "y = torch.empty_like(x)\nrelu[(x.numel() // 1024 + 1,)](x, y, x.numel())\nreturn y"
    floors = ["0", "0.0", "0.5", "missing", "0 * 1"]
    sources = [RELU.candidate(forward, top=TRITON.format(floor)) for floor in floors]
    verdicts = list(evaluator.evaluate_all(RELU.problem, sources, GPU.on("cuda:0,cuda:0")))
    assert [v.status for v in verdicts] == ["verified", "verified", "incorrect", "compile_error", "verified"], verdicts


def test_another_program_on_the_gpu_is_noted(evaluator):
    assert "gpu_in_use" not in RELU.judge(evaluator).labels
    busy = (
        "import torch\nx = torch.rand(4096, 4096, device='cuda')\nprint(flush=True)\nwhile True: (x @ x).sum().item()"
    )
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            verdict = RELU.judge(evaluator)
        finally:
            other.kill()
    assert verdict.verified and "gpu_in_use" in verdict.labels, verdict.reason
