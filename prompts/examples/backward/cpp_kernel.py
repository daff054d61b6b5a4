import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <math.h>
#include <stdint.h>

extern "C" void forward(const float* x, const float* gain, float* out, float* rstd, int64_t rows, int64_t width) {
#pragma omp parallel for
    for (int64_t row = 0; row < rows; ++row) {
        const float* in = x + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; ++i) squares += in[i] * in[i];
        const float scale = rstd[row] = 1 / sqrtf(squares / width + 1e-6f);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) out[row * width + i] = in[i] * scale * gain[i];
    }
}

// The normalised row is rebuilt, not saved. Each group of rows has a sum of its own for the gain's gradient.
extern "C" void backward(const float* x, const float* gain, const float* rstd, const float* upstream, float* dx,
                         float* partial, int64_t rows, int64_t width) {
#pragma omp parallel for
    for (int group = 0; group < 16; ++group)
        for (int64_t row = group; row < rows; row += 16) {
            const float *in = x + row * width, *g = upstream + row * width, scale = rstd[row];
            float dot = 0;
#pragma omp simd reduction(+ : dot)
            for (int64_t i = 0; i < width; ++i) dot += g[i] * gain[i] * in[i] * scale;
#pragma omp simd
            for (int64_t i = 0; i < width; ++i) {
                partial[group * width + i] += g[i] * in[i] * scale;
                dx[row * width + i] = scale * (g[i] * gain[i] - in[i] * scale * dot / width);
            }
        }
}
"""


def build(source, *command):
    """Compile without torch's headers, once for each source."""
    key = hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key)
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        code, library = folder / f"{os.getpid()}.cpp", folder / f"{os.getpid()}.so"
        code.write_text(source)
        subprocess.run([*command, "-O3", "-shared", code, "-o", library], check=True)
        library.replace(folder / "kernels.so")
    return ctypes.CDLL(str(folder / "kernels.so"))


library = build(SOURCE, os.environ.get("CXX", "c++"), "-march=native", "-fopenmp", "-fPIC")
GROUPS = 16  # as in the source


def run(function, *tensors):
    function(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), *map(ctypes.c_int64, tensors[0].shape))


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        out, rstd = torch.empty_like(x), x.new_empty(len(x))
        run(library.forward, x, gain, out, rstd)
        ctx.save_for_backward(x, gain, rstd)
        return out

    @staticmethod
    def backward(ctx, upstream):
        x, gain, rstd = ctx.saved_tensors
        dx, partial = torch.empty_like(x), x.new_zeros(GROUPS, x.shape[1])
        run(library.backward, x, gain, rstd, upstream.contiguous(), dx, partial)
        return dx, partial.sum(0)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(features))

    def forward(self, x):
        return RmsNorm.apply(x.contiguous(), self.gain)
