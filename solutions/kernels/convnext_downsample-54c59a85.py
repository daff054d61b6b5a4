"""Layer norm and a 2x2 convolution of stride 2 for Hopper, for any multiple of 32 channels up to 768.

`prepare` folds the norm's affine part into the weights, and lays them out as wgmma reads them. In `downsample` a
warpgroup takes 64 output pixels, and the weights stream through shared memory. Up to 192 channels it loads each tap's
input pixels into registers and normalises them there. Wider pixels don't fit beside the sums, so `prepare` normalises
them too, and they stream in with the weights.

Channels are shuffled within groups of 32, so that a thread's share of a wgmma fragment is 16 adjacent bytes of a
pixel. Activations therefore move between global memory and registers directly.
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
constexpr int K = 4 * C, ACROSS = 2 * C / N;  // a tile has N of the 2C output channels
constexpr bool WIDE = C > 192;
constexpr int GROUPS = C <= 128 || WIDE ? 3 : 2, ROWS = 64 * GROUPS;
constexpr int STEP = WIDE ? 64 : C % 96 == 0 ? 96 : C % 64 == 0 ? 64 : 32;  // columns in a slot of shared memory
constexpr int WEIGHT_BYTES = N * STEP * 2, SLOT_BYTES = WEIGHT_BYTES + (WIDE ? ROWS * STEP * 2 : 0);
constexpr int PACK_BLOCKS = 2 * C / 8;

struct Layer {
    const bf16 *x, *norm_weight, *norm_bias, *weight, *bias;
    bf16* out;
    uint4 *packed, *normalised;  // tiled
    float* shift;  // the bias with the norm's folded in, in shuffled order
    int height, width, pixels;  // pixels counts the output's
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
DEVICE void load(uint32_t* words, const bf16* from) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}
DEVICE uint4 gather(const uint32_t* words) { return make_uint4(words[0], words[1], words[2], words[3]); }
DEVICE int shuffled(int i) { return (i & ~30) | (i & 6) << 2 | (i & 24) >> 2; }  // its own inverse
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Each kernel may start while the one before it drains, and touches no global memory until this returns.
DEVICE void await_previous_kernel() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
}

// Four neighbouring lanes hold one pixel, as C / 8 pairs each.
DEVICE void load_pixel(uint32_t (&v)[C / 8], const bf16* tensor, int pixel) {
    UNROLL for (int i = 0; i < C / 32; ++i) load(v + 4 * i, tensor + (int64_t)pixel * C + threadIdx.x % 4 * 8 + 32 * i);
}

DEVICE void normalise(uint32_t (&v)[C / 8], float eps) {
    // Wide pixels are unpacked again in each pass, in a way that the compiler can't merge, to save registers.
    float a = 0, b = 0;
    UNROLL for (int i = 0; i < C / 8; ++i) a += low(v[i]), b += high(v[i]);
    const float mean = quad_sum(a + b) * (1.f / C);
    a = b = 0;
    UNROLL for (int i = 0; i < C / 8; ++i) {
        if (WIDE) v[i] = __byte_perm(v[i], 0, 0x1032);
        const float c = low(v[i]) - mean, d = high(v[i]) - mean;
        a = fmaf(c, c, a), b = fmaf(d, d, b);
    }
    const float scale = rsqrtf(quad_sum(a + b) * (1.f / C) + eps);
    const float shift = -mean * scale;
    UNROLL for (int i = 0; i < C / 8; ++i) {
        const float c = fmaf(low(v[i]), scale, shift), d = fmaf(high(v[i]), scale, shift);
        v[i] = WIDE ? narrow(d, c) : narrow(c, d);
    }
}

template <int SIZE>
DEVICE void pin(float (&d)[SIZE]) {
    UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int SIZE>
DEVICE void pin(uint32_t (&a)[SIZE]) {
    UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

// Slots of shared memory that one thread fills with bulk copies, and that every computing warp reads in order.
template <int SLOTS, int BYTES> struct Ring {
    static constexpr int SIZE = SLOTS * BYTES + 512;
    uint32_t base;
    int slot = 0, phase = 0;

    DEVICE Ring(void* memory, int readers) : base(__shfl_sync(~0u, (uint32_t)__cvta_generic_to_shared(memory), 0)) {
        if (threadIdx.x < SLOTS) {
            asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(full(threadIdx.x)));
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(threadIdx.x) + 8), "r"(readers));
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
    }
    DEVICE uint32_t full(int i) const { return base + SLOTS * BYTES + 16 * i; }
    DEVICE uint32_t address(int i) const { return base + i * BYTES; }
    DEVICE int next(uint32_t barrier, int parity) {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(barrier), "r"(parity) : "memory");
        const int taken = slot;
        if (++slot == SLOTS) slot = 0, phase ^= 1;
        return taken;
    }
    DEVICE int next_empty() { return next(full(slot) + 8, phase ^ 1); }
    DEVICE int next_to_fill() {
        const int i = next_empty();
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(i)), "n"(BYTES) : "memory");
        return i;
    }
    DEVICE void fill(int i, int offset, const uint4* from, int bytes) const {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(address(i) + offset), "l"(from), "r"(bytes), "r"(full(i)) : "memory");
    }
    DEVICE int next_full() { return next(full(slot), phase); }
    DEVICE void arrive(uint32_t barrier) const {
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
    }
    DEVICE void release(int i) const { arrive(full(i) + 8); }
};

// The warpgroup that copies hands its registers to the GROUPS that compute.
template <int GROUPS>
DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 3 ? 32 : 40));
}
template <int GROUPS>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 3 ? 160 : 232));
}

// The input pixel under the first tap of an output pixel.
DEVICE int corner(const Layer& p, int pixel) {
    const uint32_t at = min(pixel, p.pixels - 1), across = p.width / 2, down = p.height / 2, line = at / across;
    return (line / down * p.height + line % down * 2) * p.width + at % across * 2;
}

// A tiled matrix is [row / TILE][column / 8][row % TILE] of 16-byte pieces: wgmma's layout without a swizzle.
template <int TILE>
DEVICE int64_t tiled(int row, int column) {
    return ((int64_t)(row / TILE) * (K / 8) + column / 8) * TILE + row % TILE;
}
template <int TILE> DEVICE uint64_t descriptor(uint32_t address, int step) {
    return uint64_t(8) << 32 | (address / 16 + (TILE << 16) + step * 2 * TILE);
}

// A block takes 8 rows of the weights or 8 output pixels, one tap to a warp. The weights' rows are always shuffled,
// and their columns where they meet pixels in registers.
__global__ void __launch_bounds__(128) prepare(const Layer p) {
    __shared__ float dots[4][8];
    const int tap = threadIdx.x / 32, g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4, place = 8 * blockIdx.x + g;
    uint32_t v[C / 8];
    await_previous_kernel();
    if (WIDE && blockIdx.x >= PACK_BLOCKS) {
        const int pixel = place - 2 * C;
        load_pixel(v, p.x, corner(p, pixel) + tap / 2 * p.width + tap % 2);
        normalise(v, p.eps);
        uint4* to = p.normalised + tiled<ROWS>(pixel, tap * C + 8 * quad);
        UNROLL for (int i = 0; i < C / 8; i += 4) to[i * ROWS] = gather(v + i);
        return;
    }
    load_pixel(v, p.weight, 4 * shuffled(place) + tap);
    float dot = tap == 0 && quad == 0 ? widen(p.bias[shuffled(place)]) : 0;
    UNROLL for (int i = 0; i < C / 8; i += 4) {
        uint32_t scale[4], shift[4];
        load(scale, p.norm_weight + 8 * (i + quad));
        load(shift, p.norm_bias + 8 * (i + quad));
        UNROLL for (int j = 0; j < 4; ++j) {
            dot += low(v[i + j]) * low(shift[j]) + high(v[i + j]) * high(shift[j]);
            asm("mul.bf16x2 %0, %0, %1;" : "+r"(v[i + j]) : "r"(scale[j]));
        }
    }
    uint4* to = p.packed + tiled<N>(place, tap * C);
    if (WIDE) {
        UNROLL for (int i = 0; i < C / 8; i += 4) to[(i + quad) * N] = gather(v + i);
    } else {
        UNROLL for (int i = 0; i < C / 8; ++i) ((uint32_t*)(to + i * N))[quad] = v[i];
    }
    dots[tap][g] = quad_sum(dot);
    __syncthreads();
    if (tap == 0 && quad == 0) p.shift[place] = dots[0][g] + dots[1][g] + dots[2][g] + dots[3][g];
}

using Stream = Ring<std::min(226 * 1024 / SLOT_BYTES, 16), SLOT_BYTES>;

// Waits for the next slot, and issues product(address, k) for each 16 columns of it.
template <class Product> DEVICE void consume(Stream& ring, Product product) {
    const int slot = ring.next_full();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int k = 0; k < STEP / 16; ++k) product(ring.address(slot), k);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    ring.release(slot);
}

// `corners` belong to the thread's two rows in this tile, and `next` to those in its next one.
DEVICE void sum_taps(float (&sum)[N / 2], const Layer& p, Stream& ring, const int (&corners)[2], const int (&next)[2]) {
    #pragma unroll 1
    for (int tap = 0; tap < 4; ++tap) {
        uint32_t a[2][C / 8];
        UNROLL for (int r = 0; r < 2; ++r) load_pixel(a[r], p.x, corners[r] + tap / 2 * p.width + tap % 2);
        UNROLL for (int r = 0; r < 2; ++r) {  // the pixels of two taps ahead start on their way to L2
            const bf16* ahead = p.x + (int64_t)((tap < 2 ? corners[r] + p.width : next[r]) + tap % 2) * C;
            UNROLL for (int c = 0; c < C; c += 128) if (c + threadIdx.x % 4 * 32 < C) asm volatile(
                "prefetch.global.L2 [%0];" ::"l"(ahead + c + threadIdx.x % 4 * 32));
        }
        UNROLL for (int r = 0; r < 2; ++r) normalise(a[r], p.eps), pin(a[r]);
        UNROLL for (int first = 0; first < C / 8; first += STEP / 8) consume(ring, [&](uint32_t address, int k) {
            const int i = first + 2 * k;
            mma(sum, a[0][i], a[1][i], a[0][i + 1], a[1][i + 1], descriptor<N>(address, k));
        });
    }
}

__global__ void __launch_bounds__(128 * GROUPS + 128, 1) downsample(const Layer p) {
    extern __shared__ __align__(128) char memory[];
    Stream ring(memory, 4 * GROUPS);
    const int warp = warp_index(), quad = threadIdx.x % 4, tiles = (p.pixels + ROWS - 1) / ROWS * ACROSS;
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4 * GROUPS) {
        give_registers<GROUPS>();
        if (threadIdx.x != 128 * GROUPS) return;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            #pragma unroll 1
            for (int k = 0; k < K; k += STEP) {
                const int slot = ring.next_to_fill();
                ring.fill(slot, 0, p.packed + tiled<N>(tile % ACROSS * N, k), WEIGHT_BYTES);
                if (WIDE)
                    ring.fill(slot, WEIGHT_BYTES, p.normalised + tiled<ROWS>(tile / ACROSS * ROWS, k),
                              SLOT_BYTES - WEIGHT_BYTES);
            }
        }
    } else {
        take_registers<GROUPS>();
        auto first_row = [&](int tile) { return tile / ACROSS * ROWS + 16 * warp + threadIdx.x % 32 / 4; };
        int next[2] = {corner(p, first_row(blockIdx.x)), corner(p, first_row(blockIdx.x) + 8)};
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const int row = first_row(tile), column = tile % ACROSS * N, corners[2] = {next[0], next[1]};
            UNROLL for (int r = 0; r < 2; ++r) next[r] = corner(p, first_row(tile + gridDim.x) + 8 * r);
            float sum[N / 2];
            UNROLL for (int j = 0; j < N / 8; ++j) {
                const float2 v = ((const float2*)(p.shift + column))[4 * j + quad];
                sum[4 * j] = sum[4 * j + 2] = v.x, sum[4 * j + 1] = sum[4 * j + 3] = v.y;
            }
            pin(sum);
            if constexpr (WIDE) {
                #pragma unroll 1
                for (int step = 0; step < K / STEP; ++step) consume(ring, [&](uint32_t address, int k) {
                    mma(sum, descriptor<ROWS>(address + WEIGHT_BYTES + warp / 4 * 1024, k), descriptor<N>(address, k));
                });
            } else {
                sum_taps(sum, p, ring, corners, next);
            }
            pin(sum);
            UNROLL for (int r = 0; r < 2; ++r) UNROLL for (int i = 0; i < N / 32; ++i) {
                uint32_t v[4];
                UNROLL for (int j = 0; j < 4; ++j) v[j] =
                    narrow(sum[16 * i + 4 * j + 2 * r], sum[16 * i + 4 * j + 2 * r + 1]);
                if (row + 8 * r < p.pixels)
                    *(uint4*)(p.out + (int64_t)(row + 8 * r) * 2 * C + column + 32 * i + 8 * quad) = gather(v);
            }
        }
    }
}

static void start(void (*kernel)(Layer), int blocks, int threads, int shared, cudaStream_t stream, const Layer& p) {
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), (size_t)shared, stream, &overlap, 1};
    if (shared) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    cudaLaunchKernelEx(&config, kernel, p);
}

// The packed weights, the shift, and the normalised pixels in whole tiles.
extern "C" int64_t scratch_bytes(int pixels) {
    return 4 * C * K + 8 * C + (WIDE ? int64_t(pixels + ROWS - 1) / ROWS * ROWS * K * 2 : 0);
}

extern "C" int launch(bf16** t, int batch, int height, int width, float eps, int processors, cudaStream_t stream) {
    uint4 *packed = (uint4*)t[6], *shift = packed + C * C, *normalised = shift + C / 2;
    const Layer p = {t[0], t[1], t[2], t[3], t[4], t[5], packed, normalised, (float*)shift,
                     height, width, batch * (height / 2) * (width / 2), eps};
    start(prepare, PACK_BLOCKS + (WIDE ? (p.pixels + 7) / 8 : 0), 128, 0, stream, p);
    start(downsample, std::min((p.pixels + ROWS - 1) / ROWS * ACROSS, processors), 128 * GROUPS + 128, Stream::SIZE,
          stream, p);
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
    """wgmma for 64 x `columns` x 16, with the left operand in registers or in shared memory."""
    n = columns // 2
    sums = ", ".join(f"%{i}" for i in range(n))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(n))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16"
    return f"""
DEVICE void mma(float (&d)[{n}], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, 1, 1, 1, 0;"
                 : {outputs} : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b));
}}
DEVICE void mma(float (&d)[{n}], uint64_t a, uint64_t b) {{
    asm volatile("{opcode} {{{sums}}}, %{n}, %{n + 1}, 1, 1, 1, 0, 0;" : {outputs} : "l"(a), "l"(b));
}}
"""


def source(channels):
    columns = max(n for n in range(32, 193, 32) if 2 * channels % n == 0)
    return f"{HEADER}constexpr int C = {channels}, N = {columns};{mma_source(columns)}{SOURCE}"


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
    built.scratch_bytes.restype = ctypes.c_int64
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
        if channels % 32 or channels > 768:
            raise ValueError(f"channels must be a multiple of 32 up to 768, not {channels}")
        self.norm = nn.LayerNorm(channels, eps=eps)
        self.conv = nn.Conv2d(channels, 2 * channels, 2, stride=2)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x, weight = dense(x, torch.channels_last), dense(self.conv.weight, torch.channels_last)
        batch, channels, height, width = x.shape
        kernels = library(channels)
        shape = (batch, 2 * channels, height // 2, width // 2)
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        scratch = x.new_empty(kernels.scratch_bytes(batch * (height // 2) * (width // 2)), dtype=torch.uint8)
        tensors = [x, dense(self.norm.weight), dense(self.norm.bias), weight, dense(self.conv.bias), out, scratch]
        pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
        with torch.cuda.device(x.device):
            stream = torch.cuda.current_stream().cuda_stream
            if error := kernels.launch(pointers, batch, height, width, self.norm.eps, processors, stream):
                raise RuntimeError(f"CUDA error {error}")
        return out
