"""One tiny problem with a right kernel in each language. Where one of them fails, the machine is at fault."""

from evaluator.problem import Problem

PROBLEM = Problem(
    name="sample",
    text="""import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2


def get_inputs():
    return [torch.randn(256)]


def get_init_inputs():
    return []
""",
)

_MODULE = """import ctypes, os, pathlib, subprocess
import torch
{build}


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        {launch}
        return y
"""
_CALL = "library.twice(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()))"
_LOOP = 'extern "C" void twice(const float* x, float* y) { for (int i = 0; i < 256; ++i) y[i] = x[i] * 2; }'
_CPP = f"""
folder = pathlib.Path(__file__).parent
(folder / "twice.cpp").write_text('#include <cmath>\\n{_LOOP}')
compiler = os.environ.get("CXX", "c++")
subprocess.run([compiler, "-fopenmp", "-fPIC", "-shared", "twice.cpp", "-o", "twice.so"], cwd=folder, check=True)
library = ctypes.CDLL(str(folder / "twice.so"))"""
_LOAD_INLINE = f"""from torch.utils.cpp_extension import load_inline

code = '#include <Python.h>\\n{_LOOP}'
library = ctypes.CDLL(load_inline("twice", cpp_sources=code, no_implicit_headers=True, is_python_module=False))"""
_CUDA = '''
folder = pathlib.Path(__file__).parent
(folder / "twice.cu").write_text("""
__global__ void kernel(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] * 2; }
extern "C" int twice(const float* x, float* y) { kernel<<<1, 256>>>(x, y); return cudaGetLastError(); }
""")
target = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
subprocess.run(["nvcc", target, "-Xcompiler=-fPIC", "-shared", "twice.cu", "-o", "twice.so"], cwd=folder, check=True)
library = ctypes.CDLL(str(folder / "twice.so"))'''
_TRITON = """import triton
import triton.language as tl


@triton.jit
def twice(x, y):
    offsets = tl.arange(0, 256)
    tl.store(y + offsets, tl.load(x + offsets) * 2)"""

KERNELS = {
    "cpp": _MODULE.format(build=_CPP, launch=_CALL),
    "load_inline": _MODULE.format(build=_LOAD_INLINE, launch=_CALL),
    "cuda": _MODULE.format(
        build=_CUDA, launch=f'status = {_CALL}\n        assert not status, f"CUDA error {{status}}"'
    ),
    "triton": _MODULE.format(build=_TRITON, launch="twice[(1,)](x, y)"),
}
