import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <cuda_runtime.h>
#include <stdint.h>

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// One warp takes a row.
__global__ void forward_rows(const float* x, const float* gain, float* out, float* rstd, int64_t width) {
    const int64_t start = blockIdx.x * width;
    float squares = 0;
    for (int64_t i = threadIdx.x; i < width; i += 32) squares += x[start + i] * x[start + i];
    const float scale = rsqrtf(warp_sum(squares) / width + 1e-6f);
    if (threadIdx.x == 0) rstd[blockIdx.x] = scale;
    for (int64_t i = threadIdx.x; i < width; i += 32) out[start + i] = x[start + i] * scale * gain[i];
}

// The normalised row is rebuilt, not saved. Each group of rows has a sum of its own for the gain's gradient.
__global__ void backward_rows(const float* x, const float* gain, const float* rstd, const float* upstream, float* dx,
                              float* partial, int64_t rows, int64_t width) {
    for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
        const float *in = x + row * width, *g = upstream + row * width, scale = rstd[row];
        float dot = 0;
        for (int64_t i = threadIdx.x; i < width; i += 32) dot += g[i] * gain[i] * in[i] * scale;
        dot = warp_sum(dot) / width;
        for (int64_t i = threadIdx.x; i < width; i += 32) {
            partial[blockIdx.x * width + i] += g[i] * in[i] * scale;
            dx[row * width + i] = scale * (g[i] * gain[i] - in[i] * scale * dot);
        }
    }
}

extern "C" int forward(float* x, float* gain, float* out, float* rstd, int64_t rows, int64_t width,
                       cudaStream_t stream) {
    forward_rows<<<rows, 32, 0, stream>>>(x, gain, out, rstd, width);
    return cudaGetLastError();
}

extern "C" int backward(float* x, float* gain, float* rstd, float* upstream, float* dx, float* partial, int64_t rows,
                        int64_t width, cudaStream_t stream) {
    backward_rows<<<512, 32, 0, stream>>>(x, gain, rstd, upstream, dx, partial, rows, width);
    return cudaGetLastError();
}
"""


def build(source, *command):
    """Compile without torch's headers, once for each source."""
    key = hashlib.sha256(repr((source, command)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key)
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        code, library = folder / f"{os.getpid()}.cu", folder / f"{os.getpid()}.so"
        code.write_text(source)
        subprocess.run([*command, "-O3", "-shared", code, "-o", library], check=True)
        library.replace(folder / "kernels.so")
    return ctypes.CDLL(str(folder / "kernels.so"))


major, minor = torch.cuda.get_device_capability()
arch = f"{major}{minor}a" if major >= 9 else f"{major}{minor}"  # the newest tensor core instructions need the suffix
library = build(SOURCE, "nvcc", f"-gencode=arch=compute_{arch},code=sm_{arch}", "-Xcompiler=-fPIC")
GROUPS = 512  # as in the source


def run(function, *tensors):
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if error := function(*addresses, *map(ctypes.c_int64, tensors[0].shape), stream):
        raise RuntimeError(f"CUDA error {error}")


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
