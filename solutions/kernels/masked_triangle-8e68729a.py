"""Triangle multiplication for Hopper: outgoing or incoming, with or without a mask, 64 or 128 wide.

There are three steps. `front` normalises z and writes both gated projections as one plane for each
channel. cuBLAS multiplies the planes. `back` reads the product's planes and z, and does the rest. Planes are padded
with zeros to a multiple of 8 in both directions, which keeps every row aligned.

In both kernels the raw weights stay in shared memory, and independent warpgroups take 64 positions at a time. Channels
are shuffled within groups of 32, so that a thread's share of a wgmma fragment is 16 adjacent bytes of a position.
z and the result therefore move between global memory and registers directly.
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
constexpr int FRONT_GROUPS = 3, BACK_GROUPS = 3;
constexpr int PAIRS = C / 8;  // of one position's channels, in each of four neighbouring lanes
constexpr int TILE_BYTES = 128 * C * 2;  // 64 rows of a projection above the same 64 of its gate

struct Triangle {
    const bf16 *z, *mask, *norm[2], *out_norm[2], *value[3], *gate[3];  // left, right and output
    bf16 *planes, *out;
    int length, side, positions;  // side is the padded length, and positions counts a channel's padded planes
    float eps, out_eps;
};

DEVICE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE uint32_t narrow(float a, float b) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
    return pair;
}
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
DEVICE float quad_sum(float v) {
    v += __shfl_xor_sync(~0u, v, 1);
    return v + __shfl_xor_sync(~0u, v, 2);
}
DEVICE void load(uint32_t* words, const bf16* from) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}
DEVICE int shuffled(int i) { return (i & ~30) | (i & 6) << 2 | (i & 24) >> 2; }  // its own inverse
DEVICE void sync_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// The weights are halved, and 2v * sigmoid(2g) = v + v * tanh(g).
DEVICE float gated(float v, float g) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(g));
    return fmaf(v, g, v);
}

// The row of z at a position of the padded planes, or -1 in the padding.
DEVICE int row_at(const Triangle& p, uint32_t position) {
    const uint32_t side = p.side, line = position / side, j = position % side, i = line % side;
    return position < p.positions && i < p.length && j < p.length ? int((line / side * p.length + i) * p.length + j)
                                                                  : -1;
}

// Finds the thread's two rows in a tile, and starts them on their way to L2.
DEVICE void locate(int (&rows)[2], const Triangle& p, int tile) {
    UNROLL for (int r = 0; r < 2; ++r) {
        rows[r] = row_at(p, 64 * tile + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r);
        if (rows[r] >= 0)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(p.z + (int64_t)rows[r] * C + threadIdx.x % 4 * (C / 4)));
    }
}

DEVICE void load_rows(uint32_t (&v)[2][PAIRS], const bf16* z, const int (&rows)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < C / 32; ++i)
        if (rows[r] >= 0) load(v[r] + 4 * i, z + (int64_t)rows[r] * C + threadIdx.x % 4 * 8 + 32 * i);
}

// `affine` is the norm's weight followed by its bias.
DEVICE void normalise(uint32_t (&v)[2][PAIRS], const bf16* affine, float eps) {
    UNROLL for (int r = 0; r < 2; ++r) {
        float f[2 * PAIRS], a = 0, b = 0;
        UNROLL for (int i = 0; i < PAIRS; ++i) a += f[2 * i] = low(v[r][i]), b += f[2 * i + 1] = high(v[r][i]);
        const float mean = quad_sum(a + b) * (1.f / C);
        UNROLL for (int i = 0; i < 2 * PAIRS; ++i) f[i] -= mean;
        a = b = 0;
        UNROLL for (int i = 0; i < 2 * PAIRS; i += 2) a = fmaf(f[i], f[i], a), b = fmaf(f[i + 1], f[i + 1], b);
        const float scale = rsqrtf(quad_sum(a + b) * (1.f / C) + eps);
        UNROLL for (int i = 0; i < PAIRS; ++i) v[r][i] = narrow(f[2 * i] * scale, f[2 * i + 1] * scale);
    }
    UNROLL for (int i = 0; i < C / 32; ++i) {
        uint32_t weight[4], bias[4];
        load(weight, affine + threadIdx.x % 4 * 8 + 32 * i);
        load(bias, affine + C + threadIdx.x % 4 * 8 + 32 * i);
        UNROLL for (int j = 0; j < 8; ++j) v[j / 4][4 * i + j % 4] =
            fma_pairs(v[j / 4][4 * i + j % 4], weight[j % 4], bias[j % 4]);
    }
    UNROLL for (int i = 0; i < 2 * PAIRS; ++i) asm volatile("" : "+r"(v[i / PAIRS][i % PAIRS])::"memory");
}

DEVICE void stage_affine(bf16* to, const bf16* weight, const bf16* bias) {
    if (threadIdx.x < C) to[threadIdx.x] = weight[threadIdx.x], to[C + threadIdx.x] = bias[threadIdx.x];
}

// Halves a projection and its gate into C / 64 tiles of [column / 8][row] 16-byte pieces, with rows and columns
// shuffled.
template <int GROUPS> DEVICE void stage_weights(char* tiles, const bf16* value, const bf16* gate) {
    UNROLL for (int first = 0; first < 2 * C; first += 32 * GROUPS) {
        const int n = first + threadIdx.x / 4, quad = threadIdx.x % 4;
        const bf16* from = (n & 64 ? gate : value) + shuffled(min(n, 2 * C - 1) / 128 * 64 + n % 64) * C + 8 * quad;
        uint32_t w[PAIRS];
        UNROLL for (int i = 0; i < C / 32; ++i) load(w + 4 * i, from + 32 * i);
        UNROLL for (int i = 0; i < PAIRS; ++i) if (n < 2 * C)(
            (uint32_t*)(tiles + n / 128 * TILE_BYTES))[(i * 128 + n % 128) * 4 + quad] = fma_pairs(w[i], 0x3f003f00, 0);
    }
}

DEVICE void publish_weights() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// d = a times 2N rows of a tile. a[0] is the thread's upper row, and a[1] the one 8 below it.
template <int N> DEVICE void multiply(float (&d)[N], const uint32_t (&a)[2][PAIRS], uint32_t address) {
    UNROLL for (int k = 0; k < C / 16; ++k) mma(d, a[0][2 * k], a[1][2 * k], a[0][2 * k + 1], a[1][2 * k + 1],
                                                uint64_t(8) << 32 | (address / 16 + (128 << 16) + 256 * k), k);
}
DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_finish() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
template <int N>
DEVICE void pin(float (&d)[N]) {
    UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Planes pass through shared memory as a line of 64 positions for each shuffled channel, swizzled against bank
// conflicts.
DEVICE int staged(int line, int piece) { return 128 * line + 16 * (piece ^ line % 8); }

constexpr int FRONT_WEIGHTS = 2 * C / 64 * TILE_BYTES, FRONT_SHARED = FRONT_WEIGHTS + FRONT_GROUPS * 16384;

__global__ void __launch_bounds__(128 * FRONT_GROUPS, 1) front(const Triangle p) {
    extern __shared__ __align__(128) char memory[];
    __shared__ __align__(16) bf16 affine[2 * C];
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128,
              step = gridDim.x * FRONT_GROUPS;
    const uint32_t base = __cvta_generic_to_shared(memory);
    int tile = blockIdx.x * FRONT_GROUPS + group, rows[2];
    locate(rows, p, tile);
    UNROLL for (int i = 0; i < 2; ++i)
        stage_weights<FRONT_GROUPS>(memory + i * FRONT_WEIGHTS / 2, p.value[i], p.gate[i]);
    stage_affine(affine, p.norm[0], p.norm[1]);
    publish_weights();
    for (; tile < p.positions / 64; tile += step) {
        uint32_t a[2][PAIRS] = {}, keep[2];
        load_rows(a, p.z, rows);
        UNROLL for (int r = 0; r < 2; ++r) keep[r] = 0x10001u * (rows[r] < 0 ? 0 : p.mask ? p.mask[rows[r]] : 0x3f80);
        locate(rows, p, tile + step);
        normalise(a, affine, p.eps);
        #pragma unroll 1
        for (int chunk = 0; chunk < 2 * C / 64; ++chunk) {
            const int buffer = FRONT_WEIGHTS + (2 * group + chunk % 2) * 8192;
            float d[64];
            mma_begin();
            multiply(d, a, base + chunk * TILE_BYTES);
            mma_finish();
            pin(d);
            UNROLL for (int i = 0; i < 4; ++i) {
                uint32_t v[4];
                UNROLL for (int j = 0; j < 4; ++j) {
                    const int n = 8 * i + 2 * j;
                    v[j] = fma_pairs(narrow(gated(d[n], d[n + 32]), gated(d[n + 1], d[n + 33])), keep[j % 2], 0);
                }
                const int place = staged(16 * i + thread % 32 / 16 * 8 + thread % 8, thread / 32 * 2 + thread / 8 % 2);
                asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                             ::"r"(base + buffer + place), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
            }
            sync_group(group);
            bf16* to =
                p.planes + (int64_t)(64 * chunk + shuffled(thread / 8)) * p.positions + 64 * tile + thread % 8 * 8;
            uint4 v[4];
            UNROLL for (int i = 0; i < 4; ++i) v[i] =
                *(const uint4*)(memory + buffer + 2048 * i + staged(thread / 8, thread % 8));
            UNROLL for (int i = 0; i < 4; ++i) __stcs((uint4*)(to + (int64_t)shuffled(16 * i) * p.positions), v[i]);
        }
    }
}

constexpr int BACK_WEIGHTS = C / 64 * TILE_BYTES, BACK_SHARED = BACK_WEIGHTS + BACK_GROUPS * 2 * C * 128;

__global__ void __launch_bounds__(128 * BACK_GROUPS, 1) back(const Triangle p) {
    extern __shared__ __align__(128) char memory[];
    __shared__ __align__(16) bf16 affine[4 * C];
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), thread = threadIdx.x % 128,
              step = gridDim.x * BACK_GROUPS;
    const uint32_t base = __cvta_generic_to_shared(memory), buffers = base + BACK_WEIGHTS + group * 2 * C * 128;
    int tile = blockIdx.x * BACK_GROUPS + group, next_rows[2];
    auto fetch = [&](int wanted, int turn) {
        if (wanted >= p.positions / 64) return;
        const bf16* from = p.planes + (int64_t)shuffled(thread / 8) * p.positions + 64 * wanted + thread % 8 * 8;
        UNROLL for (int i = 0; i < C / 16; ++i)
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                         ::"r"(buffers + turn * C * 128 + 2048 * i + staged(thread / 8, thread % 8)),
                           "l"(from + (int64_t)shuffled(16 * i) * p.positions) : "memory");
        locate(next_rows, p, wanted);
    };
    fetch(tile, 0);
    stage_weights<BACK_GROUPS>(memory, p.value[2], p.gate[2]);
    stage_affine(affine, p.norm[0], p.norm[1]);
    stage_affine(affine + 2 * C, p.out_norm[0], p.out_norm[1]);
    publish_weights();
    for (int turn = 0; tile < p.positions / 64; tile += step, turn ^= 1) {
        const int rows[2] = {next_rows[0], next_rows[1]};
        uint32_t z[2][PAIRS] = {}, x[2][PAIRS];
        load_rows(z, p.z, rows);
        asm volatile("cp.async.wait_all;" ::: "memory");
        sync_group(group);
        fetch(tile + step, turn ^ 1);
        UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < PAIRS; i += 4) asm volatile(
            "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(x[r][i]), "=r"(x[r][i + 1]),
            "=r"(x[r][i + 2]),
            "=r"(x[r][i + 3]) : "r"(buffers + turn * C * 128 + 1024 * i + staged(thread % 32, thread / 32 * 2 + r)) :
            "memory");
        normalise(x, affine + 2 * C, p.out_eps);
        normalise(z, affine, p.eps);
        #pragma unroll 1
        for (int chunk = 0; chunk < C / 64; ++chunk) {
            float value[32], gate[32];
            mma_begin();
            multiply(value, x, base + chunk * TILE_BYTES);
            multiply(gate, z, base + chunk * TILE_BYTES + 64 * 16);
            mma_finish();
            pin(value), pin(gate);
            UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < 2; ++i) {
                uint32_t v[4];
                UNROLL for (int j = 0; j < 4; ++j) {
                    const int n = 16 * i + 4 * j + 2 * r;
                    v[j] = narrow(gated(value[n], gate[n]), gated(value[n + 1], gate[n + 1]));
                }
                bf16* to = p.out + (int64_t)rows[r] * C + 64 * chunk + 32 * i + thread % 4 * 8;
                if (rows[r] >= 0) *(uint4*)to = make_uint4(v[0], v[1], v[2], v[3]);
            }
        }
    }
}

// Runs `front` if there is no output yet, and `back` if there is.
extern "C" int launch(bf16** t, int batch, int length, int side, float eps, float out_eps, int processors,
                      cudaStream_t stream) {
    const Triangle p = {t[0], t[1], {t[2], t[3]}, {t[4], t[5]}, {t[6], t[7], t[8]}, {t[9], t[10], t[11]}, t[12], t[13],
                        length, side, batch * side * side, eps, out_eps};
    const auto kernel = p.out ? back : front;
    const int groups = p.out ? BACK_GROUPS : FRONT_GROUPS, shared = p.out ? BACK_SHARED : FRONT_SHARED;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    kernel<<<std::min(processors, (p.positions / 64 + groups - 1) / groups), 128 * groups, shared, stream>>>(p);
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


def mma_source(columns):
    """wgmma for 64 x `columns` x 16, with the left operand in registers."""
    n = columns // 2
    sums = ", ".join(f"%{i}" for i in range(n))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n))
    return f"""
DEVICE void mma(float (&d)[{n}], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b, int accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{n + 5}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {{{sums}}},"
                 "{{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, p, 1, 1, 0; }}"
                 : {outputs} : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "r"(accumulate));
}}
"""


def source(width):
    return f"{HEADER}constexpr int C = {width};{mma_source(64)}{mma_source(128)}{SOURCE}"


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
def library(width):
    built = build(source(width))
    integer, real, pointer = ctypes.c_int, ctypes.c_float, ctypes.c_void_p
    built.launch.argtypes = [pointer, integer, integer, integer, real, real, integer, pointer]
    return built


def dense(tensor):
    """The tensor as the kernels read it: without gaps, and aligned to 16 bytes."""
    if tensor.dtype != torch.bfloat16:
        raise TypeError(f"These kernels take bfloat16, not {tensor.dtype}")
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class ModelNew(nn.Module):
    def __init__(self, width, incoming=0):
        super().__init__()
        if width not in (64, 128):
            raise ValueError(f"width must be 64 or 128, not {width}")
        self.norm, self.out_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.left, self.right, self.left_gate, self.right_gate, self.gate, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(6)
        )
        self.incoming = incoming

    def forward(self, z, mask=None):
        batch, length, _, width = z.shape
        side = (length + 7) // 8 * 8
        if mask is not None:
            mask = mask.to(z.dtype).expand(batch, length, length).contiguous()
        norms = [tensor for norm in (self.norm, self.out_norm) for tensor in (norm.weight, norm.bias)]
        layers = (self.left, self.right, self.out, self.left_gate, self.right_gate, self.gate)
        inputs = [dense(z), mask, *map(dense, norms), *(dense(layer.weight) for layer in layers)]
        processors = torch.cuda.get_device_properties(z.device).multi_processor_count

        def launch(planes, out):
            addresses = [None if tensor is None else tensor.data_ptr() for tensor in (*inputs, planes, out)]
            pointers = (ctypes.c_void_p * len(addresses))(*addresses)
            with torch.cuda.device(z.device):
                stream = torch.cuda.current_stream().cuda_stream
                arguments = (batch, length, side, self.norm.eps, self.out_norm.eps, processors, stream)
                if error := library(width).launch(pointers, *arguments):
                    raise RuntimeError(f"CUDA error {error}")

        planes = z.new_empty(2, width * batch, side, side)
        launch(planes, None)
        planes = torch.bmm(planes[0].mT, planes[1]) if self.incoming else torch.bmm(planes[0], planes[1].mT)
        out = z.new_empty(z.shape)
        launch(planes, out)
        return out
