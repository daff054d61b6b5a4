import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <mma.h>
#include <stdint.h>
using namespace nvcuda::wmma;

constexpr int TILE = 64, PITCH = TILE + 8;  // the padding avoids bank conflicts

// 16 bytes a thread, with zeros beyond the edges. K is a multiple of 8.
__device__ void stage(half (*to)[PITCH], const half* from, int first, int rows, int k, int K) {
    for (int i = threadIdx.x; i < TILE * TILE / 8; i += blockDim.x) {
        const int r = i / (TILE / 8), c = i % (TILE / 8) * 8;
        const bool inside = first + r < rows && k + c < K;
        *(uint4*)&to[r][c] = inside ? *(const uint4*)(from + (int64_t)(first + r) * K + k + c) : make_uint4(0, 0, 0, 0);
    }
}

// Four warps, each with 16 rows of the block's tile.
__global__ void linear_relu(const half* x, const half* w, const half* bias, half* out, int M, int N, int K) {
    __shared__ __align__(32) half a[TILE][PITCH];
    __shared__ __align__(32) half b[TILE][PITCH];
    __shared__ __align__(32) float c[TILE][PITCH];
    const int m = blockIdx.x * TILE, n = blockIdx.y * TILE, row = threadIdx.x / 32 * 16;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> acc[4];
    for (int j = 0; j < 4; ++j) fill_fragment(acc[j], 0.f);
    for (int k = 0; k < K; k += TILE) {
        stage(a, x, m, M, k, K);
        stage(b, w, n, N, k, K);
        __syncthreads();
        for (int i = 0; i < TILE; i += 16) {
            load_matrix_sync(left, &a[row][i], PITCH);
            for (int j = 0; j < 4; ++j) {
                load_matrix_sync(right, &b[16 * j][i], PITCH);
                mma_sync(acc[j], left, right, acc[j]);
            }
        }
        __syncthreads();
    }
    for (int j = 0; j < 4; ++j) store_matrix_sync(&c[row][16 * j], acc[j], PITCH, mem_row_major);
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {  // the epilogue, with contiguous stores
        const int r = i / TILE, s = i % TILE;
        if (m + r < M && n + s < N)
            out[(int64_t)(m + r) * N + n + s] = __float2half(fmaxf(c[r][s] + __half2float(bias[n + s]), 0));
    }
}

extern "C" int launch(const half* x, const half* w, const half* bias, half* out, int M, int N, int K, cudaStream_t s) {
    linear_relu<<<dim3((M + TILE - 1) / TILE, (N + TILE - 1) / TILE), 128, 0, s>>>(x, w, bias, out, M, N, K);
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
library.launch.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int] * 3 + [ctypes.c_void_p]


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        x, w = x.contiguous(), self.linear.weight.contiguous()
        (M, K), N = x.shape, len(w)
        out = x.new_empty(M, N)
        pointers = (tensor.data_ptr() for tensor in (x, w, self.linear.bias, out))
        if error := library.launch(*pointers, M, N, K, torch.cuda.current_stream().cuda_stream):
            raise RuntimeError(f"CUDA error {error}")
        return out
