import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <stdint.h>

extern "C" void normalise_rows(const float* x, const float* gain, float* out, int64_t rows, int64_t width) {
#pragma omp parallel for
    for (int64_t row = 0; row < rows; ++row) {
        const float* in = x + row * width;
        float* y = out + row * width;  // stays in cache between the two loops
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < width; ++i) {
            y[i] = (in[i] > 0 ? in[i] : 0) * gain[i];
            sum += y[i];
        }
        const float scale = 1 / (sum + 1);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) y[i] *= scale;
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
library.normalise_rows.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2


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
        library.normalise_rows(x.data_ptr(), self._gain.data_ptr(), out.data_ptr(), rows, width)
        return out
