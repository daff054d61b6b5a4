"""ConvNeXt's stem in one pass over memory, for any multiple of 32 channels up to 192.

A warp multiplies 16 patches at a time by the weights, which it keeps in registers, and normalises the sums. The order
of a product's terms is free, so each of four neighbouring lanes takes one row of a patch: 12 adjacent values. Output
channels are shuffled within groups of 32, so that a lane ends with 16 adjacent bytes to store.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
constexpr int BLOCKS = 2;  // on each multiprocessor

struct Stem {
    const bf16 *x, *weight, *vectors[3];  // the convolution's bias, the norm's weight and the norm's bias
    bf16* out;
    int height, width, patches;
    float eps;
};

DEVICE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE float widen(bf16 value) { return low(value); }
DEVICE uint32_t narrow(float a, float b) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
    return pair;
}
DEVICE float quad_sum(float v) {
    v += __shfl_xor_sync(~0u, v, 1);
    return v + __shfl_xor_sync(~0u, v, 2);
}
DEVICE int shuffled(int i) { return (i & ~30) | (i & 6) << 2 | (i & 24) >> 2; }  // its own inverse

DEVICE void load_row(uint32_t (&v)[6], const bf16* from, bool aligned) {
    if (aligned) {
        UNROLL for (int i = 0; i < 3; ++i) {
            const uint2 words = __ldg((const uint2*)from + i);
            v[2 * i] = words.x, v[2 * i + 1] = words.y;
        }
    } else {
        UNROLL for (int i = 0; i < 6; ++i) v[i] = __ldg(from + 2 * i) | __ldg(from + 2 * i + 1) << 16;
    }
}

DEVICE float2
shared_pair(const float* from) {  // volatile, or these would be hoisted into more registers than there are
    float2 v;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(v.x), "=f"(v.y)
                 : "r"((uint32_t)__cvta_generic_to_shared(from))
                 : "memory");
    return v;
}

__global__ void __launch_bounds__(128, BLOCKS) stem(const Stem p) {
    __shared__ __align__(8) float vectors[3][C];
    const int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4, step = 64 * gridDim.x;
    uint32_t weight[C / 8][6], next[2][6];
    auto fetch = [&](int first) {
        UNROLL for (int r = 0; r < 2; ++r) {
            const uint32_t patch = min(first + g + 8 * r, p.patches - 1), across = p.width / 4, down = p.height / 4;
            const uint32_t line = patch / across, y = line / down * p.height + line % down * 4 + quad;
            const int64_t offset = ((int64_t)y * p.width + patch % across * 4) * 3;
            load_row(next[r], p.x + offset, p.width % 4 == 0);
            const int64_t ahead = offset + int64_t(2 * 48) * step;  // about where the patches of two steps on lie
            if (ahead < int64_t(48) * p.patches) asm volatile("prefetch.global.L2 [%0];" ::"l"(p.x + ahead));
        }
    };
    int first = 64 * blockIdx.x + threadIdx.x / 32 * 16;
    fetch(first);
    UNROLL for (int j = 0; j < C / 8; ++j) load_row(weight[j], p.weight + shuffled(8 * j + g) * 48 + 12 * quad, true);
    UNROLL for (int i = 0; i < 3; ++i) for (int c = threadIdx.x; c < C; c += 128) vectors[i][c] =
        widen(p.vectors[i][shuffled(c)]);
    __syncthreads();
    for (; first < p.patches; first += step) {
        float d[C / 8][4], scale[2];
        UNROLL for (int j = 0; j < C / 8; ++j) {
            const float2 bias = shared_pair(vectors[0] + 8 * j + 2 * quad);
            d[j][0] = d[j][2] = bias.x, d[j][1] = d[j][3] = bias.y;
        }
        UNROLL for (int k = 0; k < 6; k += 2) UNROLL for (int j = 0; j < C / 8; ++j)
            asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
                : "r"(next[0][k]), "r"(next[1][k]), "r"(next[0][k + 1]), "r"(next[1][k + 1]),
                  "r"(weight[j][k]), "r"(weight[j][k + 1]));
        fetch(first + step);
        UNROLL for (int r = 0; r < 2; ++r) {
            float sum = 0, squares = 0;
            UNROLL for (int j = 0; j < C / 8; ++j) sum += d[j][2 * r] + d[j][2 * r + 1];
            const float mean = quad_sum(sum) * (1.f / C);
            UNROLL for (int j = 0; j < C / 4; ++j) {
                const float centred = d[j / 2][2 * r + j % 2] -= mean;
                squares = fmaf(centred, centred, squares);
            }
            scale[r] = rsqrtf(quad_sum(squares) * (1.f / C) + p.eps);
        }
        UNROLL for (int i = 0; i < C / 32; ++i) {
            uint32_t v[2][4];
            UNROLL for (int j = 4 * i; j < 4 * i + 4; ++j) {
                const float2 w = shared_pair(vectors[1] + 8 * j + 2 * quad),
                             b = shared_pair(vectors[2] + 8 * j + 2 * quad);
                UNROLL for (int r = 0; r < 2; ++r) v[r][j % 4] =
                    narrow(fmaf(d[j][2 * r] * scale[r], w.x, b.x), fmaf(d[j][2 * r + 1] * scale[r], w.y, b.y));
            }
            UNROLL for (int r = 0; r < 2; ++r) if (first + g + 8 * r < p.patches) *
                (uint4*)(p.out + (int64_t)(first + g + 8 * r) * C + 32 * i + 8 * quad) =
                make_uint4(v[r][0], v[r][1], v[r][2], v[r][3]);
        }
    }
}

extern "C" int launch(bf16** t, int batch, int height, int width, float eps, int processors, cudaStream_t stream) {
    const Stem p = {t[0], t[1], {t[2], t[3], t[4]}, t[5], height, width, batch * (height / 4) * (width / 4), eps};
    stem<<<std::min((p.patches + 63) / 64, BLOCKS * processors), 128, 0, stream>>>(p);
    return cudaGetLastError();
}
"""

HEADER = """
#include <algorithm>
#include <cstdint>
#include <cuda_runtime.h>
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
using bf16 = uint16_t;
"""


def source(channels):
    return f"{HEADER}constexpr int C = {channels};{SOURCE}"


def build(text):
    """Compile without torch's headers, once for each source."""
    command = ["nvcc", "-gencode=arch=compute_90a,code=sm_90a", "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC"]
    key = hashlib.sha256(repr((text, command)).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernels", key)
    if not (folder / "kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            code, built = Path(private, "kernels.cu"), Path(private, "kernels.so")
            code.write_text(text)
            subprocess.run([*command, code, "-o", built], check=True)
            built.replace(folder / "kernels.so")
    return ctypes.CDLL(str(folder / "kernels.so"))


@functools.cache
def library(channels):
    built = build(source(channels))
    built.launch.argtypes = [ctypes.c_void_p, *[ctypes.c_int] * 3, ctypes.c_float, ctypes.c_int, ctypes.c_void_p]
    return built


def dense(tensor, memory_format=torch.contiguous_format):
    """The tensor as the kernels read it: without gaps, and aligned to 16 bytes."""
    if tensor.dtype != torch.bfloat16:
        raise TypeError(f"These kernels take bfloat16, not {tensor.dtype}")
    tensor = tensor.contiguous(memory_format=memory_format)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, channels, eps):
        super().__init__()
        if channels % 32 or channels > 192:
            raise ValueError(f"channels must be a multiple of 32 up to 192, not {channels}")
        self.conv = nn.Conv2d(3, channels, 4, stride=4)
        self.norm = nn.LayerNorm(channels, eps=eps)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = dense(x, torch.channels_last)
        batch, _, height, width = x.shape
        kernels = library(self.conv.out_channels)
        shape = (batch, self.conv.out_channels, height // 4, width // 4)
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        vectors = map(dense, (self.conv.bias, self.norm.weight, self.norm.bias))
        tensors = [x, dense(self.conv.weight, torch.channels_last), *vectors, out]
        pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        with torch.cuda.device(x.device):
            stream = torch.cuda.current_stream().cuda_stream
            if error := kernels.launch(pointers, batch, height, width, self.norm.eps, processors, stream):
                raise RuntimeError(f"CUDA error {error}")
        return out
