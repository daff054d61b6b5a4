# Written by fusewright's fuser. ModelNew runs the fused kernels on inputs like those that they were written for,
# and Model's own forward on any others.

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(features))

    def forward(self, x):
        return torch.relu(x * self.gain + 1)


batch_size = 4
features = 32


import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch


def _build(source):
    """Compile C++ without torch's headers, once for each source and kind of processor."""
    command = [os.environ.get("CXX", "c++"), "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    command += ["-fno-math-errno", "-fno-trapping-math"]
    key = hashlib.sha256(repr((source, command, torch.backends.cpu.get_cpu_capability())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key[:24])
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        code, library = folder / f"{os.getpid()}.cpp", folder / f"{os.getpid()}.so"
        code.write_text(source)
        subprocess.run([*command, code, "-o", library, "-lm"], check=True)
        library.replace(folder / "kernels.so")
    return ctypes.CDLL(str(folder / "kernels.so"))


def _pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


_kernels = _build(r"""
#include <math.h>
#include <stdint.h>

// glibc has vector forms of these, but declares them only under -ffast-math, which would lose NaNs and infinities.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED(name) extern "C" float name(float) noexcept __attribute__((simd("notinbranch")));
VECTORISED(expf) VECTORISED(logf) VECTORISED(sinf) VECTORISED(cosf)
#if __GLIBC_PREREQ(2, 35)
VECTORISED(tanhf) VECTORISED(erff) VECTORISED(expm1f) VECTORISED(log1pf)
#endif
#endif

static inline float _maximum(float a, float b) { return (a < b) | (b != b) ? b : a; }
static inline float _minimum(float a, float b) { return (a > b) | (b != b) ? b : a; }
static inline float _sigmoid(float x) { return 1 / (1 + expf(_minimum(-x, 87))); }
static inline float _tanh(float x) { return tanhf(x); }
static inline float _expm1(float x) { return expm1f(x); }
static inline float _softplus(float x) { return _maximum(x, 0) + log1pf(expf(-fabsf(x))); }
static inline float _gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
static inline float _mish(float x) { float e = expf(_minimum(x, 20)), n = e * (e + 2); return x * (n / (n + 2)); }

// mul, add, maximum, over 4 x 32 values.
extern "C" void fused_kernel_0(const float* x_0, const float* gain_1, float* result_3) {
#pragma omp parallel for collapse(2) if(false)
    for (int64_t row = 0; row < 4; ++row)
    for (int64_t first = 0; first < 32; first += 16384) {
        const int64_t last = first + 16384 < 32 ? first + 16384 : 32;
        #pragma omp simd
        for (int64_t column = first; column < last; ++column) {
            const float v0 = x_0[row * 32 + column];
            const float v1 = gain_1[column];
            const float v2 = v0 * v1;
            const float v3 = v2 + 1.0f;
            const float v4 = _maximum(v3, 0.0f);
            result_3[row * 32 + column] = v4;
        }
    }
}
""")


def _describe(value, anywhere=False):
    if isinstance(value, (list, tuple)):
        return [_describe(item, anywhere) for item in value]
    if not torch.is_tensor(value):
        return value
    return f"{'any' if anywhere else value.device.type} {value.dtype} {list(value.shape)}"


class ModelNew(Model):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self._as_traced = _describe([*arguments, *named.values()], anywhere=True) == [32]

    def forward(self, *inputs, **named):
        needs_gradients = torch.is_grad_enabled() and any(
            getattr(tensor, "requires_grad", False) for tensor in (*inputs, *self.parameters())
        )
        fits = self._as_traced and _describe(inputs) == ['cpu torch.float32 [4, 32]']
        return self._fused(*inputs) if fits and not named and not needs_gradients else super().forward(*inputs, **named)

    def _fused(self, x_in):
        device = x_in.device
        gain_1 = self.gain.contiguous()
        x_0 = x_in.contiguous()
        result_3 = torch.empty([4, 32], dtype=torch.float32, device=device)
        _kernels.fused_kernel_0(*_pointers(x_0, gain_1, result_3))
        return result_3
