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

// One warp takes a row. The second loop finds x in the cache, and y never reaches memory.
__global__ void normalise_rows(const float* x, const float* gain, float* out, int64_t rows, int64_t width) {
    const int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    if (row >= rows) return;
    x += row * width;
    out += row * width;
    float sum = 0;
    for (int64_t i = threadIdx.x; i < width; i += 32) sum += fmaxf(x[i], 0) * gain[i];
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    const float scale = 1 / (sum + 1);
    for (int64_t i = threadIdx.x; i < width; i += 32) out[i] = fmaxf(x[i], 0) * gain[i] * scale;
}

extern "C" int launch(const float* x, const float* gain, float* out, int64_t rows, int64_t width, cudaStream_t stream) {
    normalise_rows<<<(rows + 3) / 4, dim3(32, 4), 0, stream>>>(x, gain, out, rows, width);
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
library.launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2 + [ctypes.c_void_p]


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(features))
        self._key = None

    def forward(self, x):
        key = (self.log_gain.data_ptr(), self.log_gain._version)
        if key != self._key:  # the weight has changed, so derive from it again
            self._key, self._gain = key, self.log_gain.detach().exp()
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, width = x.shape
        stream = torch.cuda.current_stream().cuda_stream
        if error := library.launch(x.data_ptr(), self._gain.data_ptr(), out.data_ptr(), rows, width, stream):
            raise RuntimeError(f"CUDA error {error}")
        return out
